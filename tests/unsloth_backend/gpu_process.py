"""A process that imports Unsloth on the pretend GPU, and then runs the functions it is sent.

The import takes a minute, so it is done once. Each function gets a fork of its own, which starts
with no model loaded and whose patches and failures reach no other.
"""

import gc
import os
import pickle
import sys
import traceback
from multiprocessing.connection import Connection

from art_unsloth.errors import ExplainedError
from art_unsloth.training.job import Job
from tests.unsloth_backend import pretend_gpu


def start_unsloth(folder):
    pretend_gpu.install(folder)
    pretend_gpu.start_unsloth(with_engine=True)
    import vllm

    from tests.unsloth_backend.stand_in_engine import StandInEngine

    vllm.LLM = StandInEngine
    # Triton's interpreter takes its time by the token, and the guard reads its prompt 20 times.
    whole_prompt = Job.check_prompt
    Job.check_prompt = lambda job: whole_prompt(job)[-8:]
    gc.freeze()  # Unsloth collects garbage a dozen times as it loads a model


def answer(request):
    try:
        function, arguments, options = pickle.loads(request)
        return pickle.dumps(function(*arguments, **options))
    except ExplainedError as error:
        return pickle.dumps(error)
    except BaseException:  # other errors may name classes that only this process can import
        return pickle.dumps(RuntimeError(traceback.format_exc()))


def serve(connection):
    while request := connection.recv_bytes():
        if fork := os.fork():
            if status := os.waitpid(fork, 0)[1]:
                connection.send_bytes(pickle.dumps(RuntimeError(f"died with status {status}")))
            continue
        try:
            connection.send_bytes(answer(request))
            os._exit(0)
        finally:
            os._exit(1)


if __name__ == "__main__":
    gc.set_threshold(50_000)
    start_unsloth(sys.argv[1])
    serve(Connection(int(sys.argv[2])))
