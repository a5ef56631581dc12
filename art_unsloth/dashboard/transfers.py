"""Uploads and downloads. They reach only the dashboard's own folders."""

import csv
import filecmp
import io
import itertools
import math
import re
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import resources
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote

import numpy as np
from fastapi import FastAPI, Query, Request
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse

from art_unsloth.dashboard import products
from art_unsloth.dashboard.controls import MAX_UPLOAD_BYTES
from art_unsloth.dashboard.metrics import Points, watchlist_of
from art_unsloth.dashboard.runs import run_path
from art_unsloth.data.files import SUFFIXES
from art_unsloth.errors import InputError, excerpt

UPLOADS = "uploads"  # in the presets folder
MAX_DOWNLOAD_BYTES = 2**36
_PIECE_BYTES = 2**20


def application(presets: Path, runs: Path) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.exception_handler(InputError)
    def explain(_: Request, error: InputError) -> Response:
        return JSONResponse({"problems": [asdict(each) for each in error.problems]}, 400)

    @app.put("/upload")
    async def upload(request: Request, name: str, size: int = 0) -> dict[str, str]:
        """`size` lets a file that is too large be refused before it is sent."""
        name, folder = _safe_name(name), presets / UPLOADS
        _require_small(size)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".", delete=False) as file:
                try:
                    async for piece in request.stream():
                        _require_small(file.tell() + len(piece))
                        file.write(piece)
                    file.close()
                    return {"path": f"{UPLOADS}/{_keep(Path(file.name), folder / name).name}"}
                finally:
                    Path(file.name).unlink(missing_ok=True)
        except ClientDisconnect:
            raise InputError("The upload broke off.", "Try again.") from None
        except OSError as error:
            fix = "Check the disk's space, or start the dashboard with another --presets."
            raise InputError(f"Cannot write to {folder}: {error.strerror}.", fix) from error

    @app.get("/download")
    def download(run: str, name: str) -> Response:
        path = run_path(runs, run)
        listed = {x.path.name: x for x in (*products.exports(path), *products.evaluations(path))}
        if not (product := listed.get(name)):
            raise InputError(f"{run} has no {excerpt(name)}.", "Pick one in the Use tab.")
        if product.size > MAX_DOWNLOAD_BYTES:
            cause = f"A download may have up to {MAX_DOWNLOAD_BYTES >> 30} GiB."
            raise InputError(cause, f"Copy it from {product.path}.")
        if product.path.is_file():
            return FileResponse(product.path, filename=name)
        return _attachment(_zipped(product), f"{name}.zip", "application/zip")

    @app.get("/metrics.csv")
    def metrics(run: Annotated[list[str], Query()]) -> Response:
        series = {name: watchlist_of(runs).follower(name).whole_series() for name in run}
        return _attachment(_as_csv(series), "metrics.csv", "text/csv")

    @app.get("/plotly.js")
    def plotly() -> Response:
        return FileResponse(str(resources.files("plotly") / "package_data" / "plotly.min.js"))

    return app


def _safe_name(name: str) -> str:
    safe = re.sub(r"[^\w.-]+", "_", re.split(r"[/\\]", name)[-1])[-60:].lstrip(".-")
    if Path(safe).suffix.lower() not in {*SUFFIXES, ".py"}:
        fix = "Upload a CSV, TSV, Excel, JSON, JSON Lines or Parquet file, or an agent's .py file."
        raise InputError(f"{excerpt(name)} is not a kind of file that can be used.", fix)
    return safe


def _require_small(size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        fix = "Copy it to the dashboard's machine, and type its path."
        raise InputError(f"An upload may have up to {MAX_UPLOAD_BYTES >> 20} MiB.", fix)


def _keep(new: Path, wanted: Path) -> Path:
    """Another file of that name is never replaced, as a run that read it could not resume."""
    stem, dot, suffixes = wanted.name.partition(".")
    numbered = (wanted.with_name(f"{stem}_{n}{dot}{suffixes}") for n in itertools.count(2))
    for path in itertools.chain([wanted], numbered):
        if not (path.exists() or path.is_symlink()):
            return new.rename(path)
        with suppress(OSError):
            if filecmp.cmp(new, path, shallow=False):
                break
    return path


def _attachment(content: Iterator[Any], name: str, kind: str) -> Response:
    header = {"content-disposition": f"attachment; filename*=utf-8''{quote(name)}"}
    return StreamingResponse(content, headers=header, media_type=kind)


class _Pieces(list[bytes]):
    """A file that cannot seek, so that an archive can be sent as it is written."""

    def write(self, piece: bytes) -> int:
        self.append(piece)
        return len(piece)

    def flush(self) -> None:
        pass


def _zipped(product: products.Product) -> Iterator[bytes]:
    pieces: Any = _Pieces()
    with zipfile.ZipFile(pieces, "w") as archive:
        for file in product.files:
            entry = zipfile.ZipInfo.from_file(file, file.relative_to(product.path.parent))
            with file.open("rb") as source, archive.open(entry, "w") as target:
                while piece := source.read(_PIECE_BYTES):
                    target.write(piece)
                    yield b"".join(pieces)
                    pieces.clear()
    yield b"".join(pieces)


def _as_csv(runs: dict[str, dict[str, Points]]) -> Iterator[str]:
    """A row for each run and step, with every value as it was logged."""

    def lines(rows: list[list[Any]]) -> str:
        csv.writer(text := io.StringIO()).writerows(rows)
        return text.getvalue()

    keys = sorted({key for series in runs.values() for key in series})
    yield lines([["run", "step", *map(_as_text, keys)]])
    for name, series in runs.items():
        steps = np.unique(np.concatenate([[], *(own for own, _ in series.values())]))
        cells = np.full((len(steps), len(keys)), math.nan)
        for key, (own, values) in series.items():
            cells[np.searchsorted(steps, own), keys.index(key)] = values
        for start in range(0, len(steps), 1000):
            some = zip(steps[start:][:1000], cells[start:][:1000].tolist(), strict=True)
            yield lines(
                [
                    [_as_text(name), f"{step:.12g}", *("" if math.isnan(x) else x for x in row)]
                    for step, row in some
                ]
            )


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
