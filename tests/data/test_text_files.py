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
        ("é\nà\n".encode() + b"caf\xe9 noir", "line 1.* mixes two encodings"),
        (b"a\nb\0c", "binary"),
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


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Сколько будет два?", "cp1251"),
        ("Сколько будет два?", "koi8-r"),
        ("Πόσο κάνει δύο;", "cp1253"),
        ("Ile jabłek zostało?", "cp1250"),
        ("Kolik je tři a pět?", "cp1250"),
        ("Kaç elma kaldı?", "cp1254"),
        ("二加二等于几", "gbk"),
        ("リンゴはいくつ", "shift_jis"),
        ("Un café au lait", "mac-roman"),
        ("La réponse", "cp850"),
    ],
)
def test_another_legacy_encoding_is_warned_of(write, caplog, text, encoding):
    read_text(write("a.csv", f"question\r\n{text}".encode(encoding)))
    assert "a.csv, line 2: the file is not UTF-8" in caplog.text


def test_western_european_text_is_read_however_late_its_first_accent(write):
    text = "Größe: 5 m³, 20 °C. ¿Cuántos años? « L’été a été créé » Ação. Blåbær på sjøen. £5 ±½"
    for whole in (text, "a,b\n" * 90_000 + text):
        assert read_text(write("a.csv", whole.encode("cp1252"))) == whole
