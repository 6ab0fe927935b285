"""Text is decoded as its byte-order mark or its user says, and never by guess."""

import pytest

from quantemu.io.errors import InputError
from quantemu.io.text import read_text

TEXT = "He didn\u2019t say so.\nNo.\n"


@pytest.fixture
def read(tmp_path):
    def read(raw, *arguments):
        (tmp_path / "a.txt").write_bytes(raw)
        return read_text(tmp_path / "a.txt", 1 << 20, *arguments)

    return read


@pytest.mark.parametrize("saved", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("given", [None, "gbk"])
def test_a_byte_order_mark_decides(read, saved, given):
    assert read(f"\ufeff{TEXT}".replace("\n", "\r\n").encode(saved), given) == TEXT


@pytest.mark.parametrize("encoding", ["cp1252", "gbk", "utf-16-le"])
def test_another_encoding_must_be_given(read, encoding):
    with pytest.raises(InputError, match="--encoding"):
        read(TEXT.encode(encoding))
    assert read(TEXT.encode(encoding), encoding) == TEXT


def test_the_error_names_the_byte(read):
    with pytest.raises(InputError, match="byte 0x92 at offset 10 is not utf-8"):
        read(b"\xef\xbb\xbf" + TEXT.encode("cp1252"))


@pytest.mark.parametrize("name", ["utf-9", "base64", "undefined"])
def test_an_unknown_encoding(read, name):
    with pytest.raises(InputError, match=f"encoding must be .* got '{name}'"):
        read(b"text", name)
