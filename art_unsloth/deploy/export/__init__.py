"""Writing a trained model for other programs. Importing this loads no torch."""

from pathlib import Path

from art_unsloth.deploy.export.destination import Destination
from art_unsloth.deploy.export.hub import Repository
from art_unsloth.deploy.export.options import Options
from art_unsloth.deploy.export.process import write_unpatched
from art_unsloth.deploy.export.results import Exported
from art_unsloth.runs.trained import Trained
from art_unsloth.training.terminal import show_log_messages

__all__ = ["Exported", "export"]


def export(
    run: str | Path,
    format: str,
    out: str | Path,
    *,
    checkpoint: str | int | None = None,
    quantization: str | None = None,
    dtype: str | None = None,
    base_weights: str = "trained",
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a run's model as adapter, merged, gguf or ollama, and check it by its behaviour.

    Raises InputError if the input is at fault, and RunError if the export fails its check or
    cannot be written. Either way `out` stays as it was. `push` comes last, after `out` is whole.
    """
    show_log_messages()
    options = Options.read(format, quantization, dtype, base_weights)
    trained = Trained.find(run, checkpoint)
    inputs = [trained.adapter, Path(trained.config().model.name)]
    destination = Destination.claim(out, options.format, overwrite, keep=inputs)
    repository = Repository.reach(push, public, options.format)
    with destination.staged() as (folder, scratch):
        check = write_unpatched((trained, options, destination, folder, scratch))
    url = repository.upload(destination) if repository else None
    return Exported(options.format, destination.path, destination.card, check, url)
