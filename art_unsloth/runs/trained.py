"""One trained adapter of a run, as `eval`, `export` and `serve` choose it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_unsloth.config import Config, load_config
from art_unsloth.errors import InputError
from art_unsloth.runs.files import checksum
from art_unsloth.runs.folder import BEST, RunFolder


@dataclass(frozen=True)
class Trained:
    folder: RunFolder
    adapter: Path  # a folder that plain PEFT can load
    step: int

    @classmethod
    def find(cls, path: str | Path, checkpoint: str | int | None = None) -> "Trained":
        """`path` is a run folder, or an adapter's folder in one. `checkpoint` is a step or best."""
        path = Path(path).expanduser().resolve()
        if path.parent.name == "checkpoints":
            path, checkpoint = path.parents[1], checkpoint or path.name
        elif path.name in ("adapter", BEST) and not (path / "run.json").exists():
            path, checkpoint = path.parent, checkpoint or (BEST if path.name == BEST else None)
        folder = RunFolder.existing(path)
        if folder.kind == "adapt":
            cause = f"{path} is a run of `adapt`, which has an adapter for each problem."
            fix = "Its scores are in summary.json, and its adapters are in problems/."
            raise InputError(cause, fix)
        kept = {str(step): (folder.checkpoint(step), step) for step in folder.checkpoint_steps()}
        if step := folder.best_step():
            kept[BEST] = folder.best, step
        if checkpoint is None and folder.adapter.is_dir():
            return cls(folder, folder.adapter, folder.adapter_step())
        if (name := str(checkpoint).removeprefix("checkpoint-")) in kept:
            return cls(folder, *kept[name])
        lacks = "no final adapter yet" if checkpoint is None else f"no checkpoint {name}"
        fix = f"Give --checkpoint one of {', '.join(kept)}." if kept else "Resume its training."
        if name == BEST:
            fix += " A run keeps its best one if eval.every is set."
        raise InputError(f"{path} has {lacks}.", fix)

    @property
    def is_best(self) -> bool:
        """Whether a score chose this adapter. That is never so for the final adapter."""
        return self.adapter != self.folder.adapter and self.step == self.folder.best_step()

    @property
    def name(self) -> str:
        run = self.folder.path.name
        return run if self.adapter == self.folder.adapter else f"{run}-{self.adapter.name}"

    def config(self, overrides: Mapping[str, Any] | None = None) -> Config:
        """The run's settings, without the vLLM server that it used, which may be long gone."""
        own_engine = {"grpo.vllm_mode": "colocate", "grpo.vllm_server_base_url": None}
        config = load_config(self.folder.config_source(), {**own_engine, **(overrides or {})})
        config.model.revision = self.folder.revision_for(config.model)
        config.data.as_written |= self.folder.reads_as_written
        self._require_same_weights(Path(config.model.name))
        return config

    def _require_same_weights(self, model: Path) -> None:
        """Only the run's own model folder is checked. The user may name another on purpose."""
        info = self.folder.info()
        recorded = info.get("files_sha256", {}).get("model.name")
        if (
            recorded
            and str(model) == info["settings"]["model"]["name"]
            and model.is_dir()
            and checksum(model) != recorded
        ):
            raise InputError(
                f"{model} does not hold the model that {self.folder.path.name} was trained on.",
                f"Restore it. To use other files, name their folder in {self.folder.config}.",
                "model.name",
            )

    def summary(self) -> dict[str, Any]:
        """The run's summary.json. It is empty until the run has finished."""
        return json.loads(self.folder.summary.read_bytes()) if self.folder.summary.exists() else {}

    def measured(self) -> dict[str, Any] | None:
        """Its gain on held-out tasks, as in summary.json, if the run measured that."""
        summary = self.summary()
        best = summary.get(BEST) or {}
        if self.is_best:
            return best.get("eval") if best.get("step") == self.step else None
        kept = summary.get("rescue", {}).get("kept_step", summary.get("steps"))
        return summary.get("eval") if kept == self.step else None
