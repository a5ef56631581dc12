"""`train_agent.py` through Unsloth's own code on a CPU: `python -m benchmarks.pretend_gpu ...`.

It takes train_agent.py's arguments, and needs `--set model.sampler=torch`. Triton's interpreter
runs the kernels, so it shows what they compute on real weights, and nothing about speed or VRAM.
"""

import tempfile

from art_unsloth.cli import main
from tests.unsloth_backend import pretend_gpu

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        pretend_gpu.install(folder)
        pretend_gpu.start_unsloth(with_engine=False)
        main()
