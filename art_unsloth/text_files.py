"""Reads the text of a file, whichever way an editor or a spreadsheet program saved it."""

import gzip
import logging
import re
import zlib
from pathlib import Path

from art_unsloth.errors import InputError, excerpt

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2 * 2**30

_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
_CHUNK_BYTES = 2**22


def read_text(path: Path, *, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text, with no byte-order mark or Markdown fence, and "\\n" ending each line.

    A .gz file is unpacked, and `max_bytes` then bounds its unpacked size too.
    """
    text = _decode(_read_bytes(path, max_bytes), path)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Concatenated files have byte-order marks inside, and `copy` on Windows adds a Ctrl-Z.
    text = text.lstrip("\ufeff").replace("\n\ufeff", "\n").removesuffix("\x1a")
    return _without_code_fence(text)


def _without_code_fence(text: str) -> str:
    """Text copied from a chat comes inside a Markdown fence. Line numbers are kept."""
    opening = re.match(r"(\s*)```\w*[ \t]*(?=\n)", text)
    if not opening or not text.rstrip().endswith("\n```"):
        return text
    return opening[1] + text[opening.end() :].rstrip().removesuffix("```")


def check_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
    """Refuse a path that is missing, a folder or too large, without reading it."""
    try:
        size = path.stat().st_size
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    if path.is_dir():
        raise InputError(f"{path} is a folder.", "Name a file inside it.")
    check_size(path, size, max_bytes)


def check_size(path: Path, size: int, max_bytes: int = MAX_FILE_BYTES) -> None:
    if size > max_bytes:
        limit = f"{max_bytes / 2**20:,g} MiB" if max_bytes >= 2**20 else f"{max_bytes:,} bytes"
        raise InputError(
            f"{path} is too large: the limit is {limit}, packed or unpacked.",
            "Check that it is the right file, or use a part of it.",
        )


def _read_bytes(path: Path, max_bytes: int) -> bytearray:
    check_file(path, max_bytes)
    data = bytearray()
    try:
        with path.open("rb") as raw:
            # Go by the content, because a browser may unpack a download and keep its .gz name.
            file = gzip.open(raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw  # noqa: SIM115
            while chunk := file.read(_CHUNK_BYTES):  # pipes and gzip do not state their size
                data += chunk
                check_size(path, len(data), max_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        cause = f"{path} is a damaged gzip file: {error}."
        raise InputError(cause, "Download or pack it again.") from error
    except OSError as error:
        raise _unreadable(path, error) from error
    return data


def _unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist.", "Check the path and its spelling.")
    return InputError(
        f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.",
        "Check the path and its permissions, and close any program that locks the file.",
    )


def _decode(data: bytearray, path: Path) -> str:
    import chardet

    detected = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=len(data) + 1)
    encoding = detected["encoding"]
    fix = "Save it as plain text in UTF-8."
    if encoding is None:
        raise InputError(f"{path} is a binary file, not text.", fix)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line} is not valid {encoding.upper()}.", fix) from error
    # Nearly any bytes are valid Windows-1252, so only the user can tell if the text is right.
    if encoding == "Windows-1252" and (odd := re.search(r"[^\0-\x7f]+", text)):
        line, seen = text.count("\n", 0, odd.start()) + 1, text[max(odd.start() - 15, 0) :][:40]
        cause = f"{path.name}, line {line}: the file is not UTF-8, and reads {excerpt(seen)}."
        if re.search("Ã[\xa0-\xbf]|â€", text):
            raise InputError(f"{cause} It mixes two encodings.", fix)
        logger.warning("%s If that is garbled, save it as UTF-8.", cause)
    return text
