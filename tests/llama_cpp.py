"""A model with no adapter as a GGUF file."""

from pathlib import Path


def write_gguf(model, path, quantization="F16"):
    from art_unsloth.deploy.exports import gguf_file
    from art_unsloth.deploy.exports.tokenizer_files import Vocabulary
    from art_unsloth.deploy.exports.weights import open_model
    from art_unsloth.rollout.chat import ChatFormat
    from art_unsloth.types import Sampling

    model = str(model)
    vocabulary = Vocabulary(model, ChatFormat.load(model))
    name = Path(model).name
    gguf_file.write_gguf(open_model(model), vocabulary, name, Sampling(), quantization, path)
    return path
