"""A model with no adapter as a GGUF file."""

from pathlib import Path


def write_gguf(model, path, quantization="F16"):
    from art_unsloth.deploy.export import gguf_file
    from art_unsloth.deploy.export.gguf_vocabulary import Vocabulary
    from art_unsloth.deploy.export.stored import open_model
    from art_unsloth.rollout.chat import ChatFormat
    from art_unsloth.types import Sampling

    model = str(model)
    vocabulary = Vocabulary.load(model, ChatFormat.load(model))
    name = Path(model).name
    gguf_file.write_gguf(open_model(model), vocabulary, name, Sampling(), quantization, path)
    return path
