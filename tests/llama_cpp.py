"""A model with no adapter as a GGUF file."""

from pathlib import Path


def write_gguf(model, path, quantization="F16"):
    from art_unsloth.deploy.export import gguf_file
    from art_unsloth.deploy.export.gguf_vocabulary import Vocabulary
    from art_unsloth.deploy.export.stored import open_model
    from art_unsloth.rollout.chat import ChatFormat

    model = str(model)
    vocabulary = Vocabulary.load(model, ChatFormat.load(model))
    gguf_file.write_gguf(open_model(model), vocabulary, Path(model).name, quantization, path)
    return path
