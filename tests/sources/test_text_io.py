"""Bytes become the text that was saved, in any usual encoding."""

import gzip

import pytest

from tests.support.data import write
from vlp import InputError
from vlp.utils.text_io import read_lines, read_text

SAVED = {
    "Stara łódź śpi przy brzegu\nŻółty pociąg jedzie przez łąkę": ["cp1250", "iso8859-2"],
    "Kočka leží na střeše\nDěti běží přes řeku": ["cp1250"],
    "Yaşlı adam ağacın yanında oturuyor\nKırmızı bir kapı": ["cp1254"],
    "แมวนอนอยู่บนหลังคา\nเด็กเล่นน้ำในแม่น้ำ": ["cp874"],
    "屋根の上で眠る白い猫\n川で遊ぶ子供たち": ["cp932", "euc-jp"],
    "一只白猫在屋顶上睡觉\n孩子们在河里玩": ["gb18030"],
    "一隻白貓在屋頂上睡覺\n孩子們在河裡玩": ["big5"],
    "지붕 위에서 자는 고양이\n강에서 노는 아이들": ["cp949"],
    "Белая кошка спит на крыше\nДети играют в реке": ["cp1251", "koi8-r", "cp866"],
    "Μια γάτα κοιμάται στη στέγη": ["cp1253"],
    "Ein müder Bär schläft\nGrüße aus Köln": ["cp1252", "mac-roman", "cp850"],
    "a baker’s window": ["cp1252", "mac-roman"],
    "a naïve painting": ["cp1252"],
    "a café at night": ["cp1252", "mac-roman"],
}


@pytest.mark.parametrize(
    ("text", "encoding"), [(text, each) for text, encodings in SAVED.items() for each in encodings]
)
def test_a_legacy_encoding_is_guessed_with_a_warning(text, encoding, capsys):
    table = "image,caption\n" + "".join(f"p.jpg,{line}\n" for line in text.splitlines())
    assert read_text(table.encode(encoding), name="t.csv") == table
    assert "t.csv is not UTF-8" in capsys.readouterr().err
    assert read_text(table.encode(encoding), encoding) == table
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("text", ["a plain cat ~{on~} a +AGE- mat\r\n", "a cat, une chèvre, 猫\n"])
def test_unicode_is_no_guess(text, encoding, capsys):
    assert read_text(text.encode(encoding)) == text
    assert capsys.readouterr().err == ""


def test_the_only_legacy_line_may_come_last(tmp_path):
    text = "a plain line\n" * 100_000 + "Белая кошка спит на крыше\n"
    assert read_text(write(tmp_path / "t.txt", text.encode("cp1251"))) == text


def test_gzip_is_unpacked_or_refused(tmp_path):
    packed = gzip.compress("één\ntwee\n".encode())
    assert list(read_lines(write(tmp_path / "t.gz", packed))) == ["één\n", "twee\n"]
    with pytest.raises(InputError, match="not a whole gzip file"):
        read_text(write(tmp_path / "t.gz", packed[:-6]))


@pytest.mark.parametrize("encoding", ["klingon", "hex"])
def test_an_unknown_encoding_is_refused(encoding):
    with pytest.raises(InputError, match=f"encoding={encoding} is not an encoding"):
        read_text(b"text", encoding)
