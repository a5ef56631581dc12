import codecs
import gzip

import pytest

from art_unsloth.errors import InputError
from art_unsloth.text_files import read_text

TEXT = "question\nCafé “au lait” for 3 €?\n"


@pytest.mark.parametrize(
    "data",
    [
        *(TEXT.encode(name) for name in ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]),
        TEXT.encode("utf-16-le"),
        TEXT.encode("utf-16-be"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
    ],
)
def test_every_encoding_gives_the_same_text(write, data):
    assert read_text(write("a.txt", data)) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "binary"),
        ("é\nà\n".encode() + b"caf\xe9", "line 3 is not valid UTF-8"),
        (b"a\nb\0c", "line 2 holds a zero byte"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "damaged gzip"),
        (b"a" * 1001, "too large"),
        (gzip.compress(b"a" * 1001, mtime=0), "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_not_text_is_refused(write, data, cause):
    with pytest.raises(InputError, match=cause):
        read_text(write("a.txt", data), max_bytes=1000)


def test_missing_file_and_folder(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_text(tmp_path / "none.txt")
    with pytest.raises(InputError, match="is a folder"):
        read_text(tmp_path)
