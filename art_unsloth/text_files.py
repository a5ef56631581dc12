"""Text from a file, however an editor or a spreadsheet saved it."""

import codecs
import gzip
import logging
import re
import zlib
from pathlib import Path

from art_unsloth.errors import InputError, excerpt

logger = logging.getLogger(__name__)

MAX_FILE_BYTES = 2 * 2**30

_MARKS = {  # UTF-32 comes first, as its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0e-\x19]")
# What other encodings look like in Windows-1252, and Western European text rarely does.
_MISREAD = re.compile(
    "[À-ÖØ-öø-ÿ]{4}|[¢-¥§-þ]{5}"  # Cyrillic, Greek, Hebrew, Arabic, Chinese, Korean
    "|[ðýþƒˆ˜¤¦¨¯¸]"  # Turkish, Czech, Japanese
    "|[a-z][À-ÖØ-ÞŠŒŽŸ]|[a-z][‚„†‡‰¡¢£¥§¬±³¹¾¿][a-z]"  # Polish, Mac OS and DOS
    "|øí|ì[a-z]|[a-z]{3}[¹³]"  # Czech and Polish
)
_SAMPLE_SIZE = 2**16
_CHUNK_BYTES = 2**22
_SAVE_AS_UTF8 = "Save it as plain text in UTF-8."


def read_text(path: Path, *, max_bytes: int = MAX_FILE_BYTES) -> str:
    """The file's text, with no byte-order mark or Markdown fence, and "\\n" ending each line.

    A .gz file is unpacked, and `max_bytes` then bounds its unpacked size too.
    """
    text = _decode(_read_bytes(path, max_bytes), path)
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves their marks at line starts, and `copy` on Windows adds a Ctrl-Z.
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
        with gzip.open(path) if _is_packed(path) else path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):  # pipes and gzip do not state their size
                data += chunk
                check_size(path, len(data), max_bytes)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(
            f"{path} is a damaged gzip file: {error}.", "Download or pack it again."
        ) from error
    except OSError as error:
        raise _unreadable(path, error) from error
    return data


def _is_packed(path: Path) -> bool:
    """Goes by content, as browsers unpack a download and leave its name."""
    if not path.is_file():
        return False  # a look into a pipe would use up its first bytes
    with path.open("rb") as file:
        return file.read(2) == b"\x1f\x8b"


def _unreadable(path: Path, error: Exception) -> InputError:
    if isinstance(error, FileNotFoundError):
        return InputError(f"{path} does not exist.", "Check the path and its spelling.")
    return InputError(
        f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.",
        "Check the path and its permissions, and close any program that locks the file.",
    )


def _decode(data: bytearray, path: Path) -> str:
    encoding = _guess_encoding(data)
    # Real text has the odd stray control character, but never many.
    sample = data[:_SAMPLE_SIZE].decode(encoding, errors="replace")
    if len(_CONTROL_CHARACTER.findall(sample)) > 2 + len(sample) // 50:
        raise InputError(f"{path} is a binary file, not text.", _SAVE_AS_UTF8)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        before = data[: error.start].decode(encoding, errors="replace")
        raise _damaged(path, before, f"is not valid {encoding.upper()}") from error
    if "\0" in text:
        raise _damaged(path, text[: text.index("\0")], "holds a zero byte")
    if encoding == "windows-1252":
        _warn_if_misread(text, path)
    return text


def _warn_if_misread(text: str, path: Path) -> None:
    """Nearly any bytes are valid Windows-1252, so decoding them proves nothing."""
    if odd := _MISREAD.search(text):
        line = _line_after(text[: odd.start()])
        seen = excerpt(text[max(odd.start() - 15, 0) : odd.end() + 15])
        logger.warning(
            "%s, line %d: the file is not UTF-8, and as Windows-1252 it reads %s. "
            "If that is garbled, save it as UTF-8.",
            path.name,
            line,
            seen,
        )


def _line_after(text: str) -> int:
    return text.count("\n") + text.count("\r") - text.count("\r\n") + 1


def _damaged(path: Path, text_before: str, fault: str) -> InputError:
    line = _line_after(text_before)
    return InputError(
        f"{path}, line {line} {fault}: the file is damaged or in another encoding.", _SAVE_AS_UTF8
    )


def _guess_encoding(data: bytearray) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    sample = data[:_SAMPLE_SIZE]
    even_zeros, odd_zeros = sample[::2].count(0), sample[1::2].count(0)
    if abs(odd_zeros - even_zeros) > max(1, len(sample) // 100):  # ASCII's high bytes
        return "utf-16-le" if odd_zeros > even_zeros else "utf-16-be"
    return "utf-8" if data.isascii() or _is_mostly_utf8(data) else "windows-1252"


def _is_mostly_utf8(data: bytearray) -> bool:
    """One bad byte must not turn every accent of a UTF-8 file into Windows-1252 garbage."""
    valid = data.decode("utf-8", errors="ignore")
    bad_bytes = len(data) - len(valid.encode())
    multibyte_characters = len(valid) - len(valid.encode("ascii", errors="ignore"))
    return multibyte_characters >= bad_bytes
