import pytest

from jquant.utils.textfiles import read_text

TEXT = "naïve 文字 🙂\nsecond\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_text_as_any_editor_saves_it(encoding, newline, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "text") == TEXT


def test_a_wrong_byte_is_named_by_its_place_in_the_file(tmp_path):
    (tmp_path / "text").write_bytes(b"a" * 100_000 + "é.".encode("latin-1"))
    with pytest.raises(ValueError, match="see byte 100000"):
        read_text(tmp_path / "text")
