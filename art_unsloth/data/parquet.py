"""Rows from a Parquet file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from art_unsloth.data.cell_text import json_value
from art_unsloth.data.rows import Row, check_length
from art_unsloth.errors import InputError, describe
from art_unsloth.text_files import check_file, check_size


def parquet_rows(path: Path) -> Iterator[Row]:
    check_file(path)
    for number, values in enumerate(_records(path), 1):
        where = f"{path.name}, row {number}"
        check_length(sum(len(v) for v in values.values() if isinstance(v, str | bytes)), where)
        yield Row(json_value(values), where)


def _records(path: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import ArrowException, parquet

    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            if len(set(names)) < len(names):
                raise InputError(
                    f"{path} has two columns of the same name.",
                    "Give each column a name of its own.",
                )
            unpacked_bytes = 0
            for batch in file.iter_batches(batch_size=256):
                unpacked_bytes += batch.nbytes
                check_size(path, unpacked_bytes)
                yield from batch.to_pylist()
    except (ArrowException, OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet ({describe(error)}).",
            "Download or export it again, and check that its suffix fits its format.",
        ) from error
