"""Reading the text files that users write."""

import codecs

import pytest

from carla_rl import CarlaRLError
from carla_rl.files import read_text

UNICODE_FORMS = {
    "utf-8": (b"", "utf-8"),
    "utf-8 with BOM": (codecs.BOM_UTF8, "utf-8"),
    "utf-16-le": (b"", "utf-16-le"),
    "utf-16-be": (b"", "utf-16-be"),
    "utf-16-le with BOM": (codecs.BOM_UTF16_LE, "utf-16-le"),
    "utf-16-be with BOM": (codecs.BOM_UTF16_BE, "utf-16-be"),
}
FORMS = {**UNICODE_FORMS, "latin-1": (b"", "latin-1")}

TEXTS = [
    "",
    "a",
    "é",
    "a=1",
    'map = "é"',
    'map = "/home/josé/Straße.xodr"\n',
    "# Größe ± 5°\nspeed\xa0=\xa08\n",
    '<?xml version="1.0" encoding="UTF-8"?>\n<road name="Città"/>\n',  # the declaration may be wrong
    '<?xml version="1.0" encoding="ISO-8859-1"?>\n<road name="Città"/>\n',
]


@pytest.fixture
def read(tmp_path):
    def write_and_read(data):
        path = tmp_path / "file"
        path.write_bytes(data)
        return read_text(path, "task")

    return write_and_read


@pytest.mark.parametrize("form", FORMS)
def test_every_encoding_and_line_ending_gives_the_same_text(read, form):
    bom, encoding = FORMS[form]
    for text in TEXTS:
        for newline in ("\n", "\r\n", "\r"):
            assert read(bom + text.replace("\n", newline).encode(encoding)) == text


@pytest.mark.parametrize("form", UNICODE_FORMS)
def test_text_beyond_latin_1_is_kept(read, form):
    bom, encoding = FORMS[form]
    text = 'map = "地图/Łódź 🚗.xodr"\u2028\n'
    assert read(bom + text.encode(encoding)) == text


def test_every_high_byte_is_read_as_latin_1(read):
    assert read(b"# " + bytes(range(128, 256))) == "# " + "".join(map(chr, range(128, 256)))


@pytest.mark.parametrize("form", FORMS)
def test_one_accent_at_the_end_of_a_big_file_is_read(read, form):
    bom, encoding = FORMS[form]
    text = '<road length="1.0"/>\n' * 100_000 + '<road name="é"/>'
    assert read(bom + text.encode(encoding)).endswith('"1.0"/>\n<road name="é"/>')


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CarlaRLError, match=r"cannot read the map .*missing\.xodr"):
        read_text(tmp_path / "missing.xodr", "map")
