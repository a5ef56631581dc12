"""Which source a run's rows come from. `advance` adds new rows, and says whether to call again."""

import time
from collections import deque
from pathlib import Path
from typing import Any

from art_unsloth.dashboard.services.following.address import Address, parse_address
from art_unsloth.dashboard.services.following.history import History
from art_unsloth.dashboard.services.following.metrics_tail import MetricsTail
from art_unsloth.dashboard.services.following.offline import OfflineRun
from art_unsloth.dashboard.services.following.online import OnlineRun
from art_unsloth.errors import InputError
from art_unsloth.runs.folder import RunFolder
from art_unsloth.runs.step_log import Row
from art_unsloth.runs.wandb_child import EVAL_STEP, STEP

PATIENCE_SECONDS = 1.5
_FOLDER = "the run folder (metrics.jsonl)"


class RemoteFeed:
    def __init__(self, address: Address) -> None:
        self._wandb = OnlineRun(address)
        self.source = self._wandb.name

    @property
    def problem(self) -> str | None:
        return self._wandb.problem

    def advance(self, history: History) -> bool:
        rows = self._wandb.read()
        history.add(rows)
        return bool(rows)

    def close(self) -> None:
        self._wandb.close()


class LocalFeed:
    """The folder's rows so far, then W&B's if the run logs there.

    W&B can lack steps for long or for good: it uploads in batches, loses a killed run's last
    rows, and is not sent the steps that a resume repeats. So the folder's new rows are held for
    `PATIENCE_SECONDS`, and stand in for any that W&B has not delivered by then.
    """

    def __init__(self, path: Path) -> None:
        self._folder = RunFolder(path)
        self._tail = MetricsTail(self._folder.metrics)
        self._folder_problem: str | None = None
        self._is_catching_up = True
        self._last_step = 0
        self._held: deque[tuple[float, Row]] = deque()
        self._wandb: OnlineRun | OfflineRun | None = None
        self._wandb_place: Address | Path | None = None

    @property
    def source(self) -> str:
        wandb = self._wandb
        if wandb is None:
            return _FOLDER
        if wandb.problem:
            return f"{_FOLDER}, because W&B cannot be read"
        return f"{wandb.name}, with earlier and late steps from the run folder"

    @property
    def problem(self) -> str | None:
        wandb = self._wandb
        return self._folder_problem or (wandb.problem if wandb else None)

    def advance(self, history: History) -> bool:
        if self._read_folder(history):
            return True
        self._choose_wandb()
        from_wandb = self._wandb.read() if self._wandb else []
        rows = []
        for row in from_wandb:
            step = row.get(EVAL_STEP, row.get(STEP))
            while self._held and isinstance(step, int | float) and self._held[0][1][STEP] < step:
                rows.append(self._held.popleft()[1])
            rows.append(row)
        patience = PATIENCE_SECONDS if self._wandb and not self._wandb.problem else 0
        while self._held and time.monotonic() - self._held[0][0] >= patience:
            rows.append(self._held.popleft()[1])
        history.add(rows)
        return bool(from_wandb)

    def close(self) -> None:
        if self._wandb:
            self._wandb.close()

    def _read_folder(self, history: History) -> bool:
        try:
            piece = self._tail.read()
        except FileNotFoundError:
            is_gone = self._last_step and not self._folder.path.exists()
            self._folder_problem = "The run folder was moved or deleted." if is_gone else None
            return False
        except OSError as error:
            self._folder_problem = f"metrics.jsonl cannot be read: {error.strerror}."
            return False
        self._folder_problem = None
        if piece.starts_over:
            history.clear()
            self._held.clear()
            self._is_catching_up = True
        if piece.rows:
            self._last_step = piece.rows[-1][STEP]
        if self._is_catching_up:
            history.add(piece.rows)
            self._is_catching_up = not piece.is_last
        else:
            self._held.extend((time.monotonic(), row) for row in piece.rows)
        return not piece.is_last

    def _choose_wandb(self) -> None:
        """The entry comes some time after the start, and a resume may change its mode."""
        try:
            place = self._place_of(self._folder.info()["wandb"])
        except (InputError, OSError, KeyError, TypeError):
            return
        if place == self._wandb_place:
            return
        self.close()
        self._wandb_place = place
        if isinstance(place, Address):
            # Each step is a row, so those before this number hold nothing new.
            self._wandb = OnlineRun(place, first_row=max(self._last_step - 1, 0))
        else:
            self._wandb = OfflineRun(place, self._last_step) if place else None

    def _place_of(self, entry: dict[str, Any]) -> Address | Path | None:
        if entry["mode"] == "online":
            return parse_address("{entity}/{project}/{id}".format_map(entry))
        return self._folder.path if entry["mode"] == "offline" else None
