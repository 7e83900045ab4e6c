import pytest

from vlp.text import words
from vlp.text.tokenizers import open_tokenizer
from vlp.text.tokenizers.whole_words import WordTokenizer


@pytest.mark.parametrize(
    ("text", "content"),
    [
        ("A Dog's 2 toys lie on the café-floor!", ["dog", "toys", "lie", "café", "floor"]),
        ("一只黑色的狗在草地上奔跑。", ["黑色", "狗", "草地", "奔跑"]),
        ("公園の犬とiPhone", ["公園", "犬", "iphone"]),
        ("สุนัขวิ่งบนหญ้า", ["สุนัข", "วิ่ง", "บน", "หญ้า"]),
        ("काला कुत्ता", ["काला", "कुत्ता"]),
        ("🐕 \ud83d ...", []),
    ],
)
def test_content_words(text, content):
    assert [*filter(words.is_content_word, words.split(text))] == content


def test_an_image_has_a_word_if_any_of_its_captions_has_it_whole():
    captions = [["A dog.", "It runs"], ["hotdogs"], ["黑色的狗"]]
    assert words.used(captions, ["dog", "runs", "狗"]).int().tolist() == [
        [1, 1, 0],
        [0, 0, 0],
        [0, 0, 1],
    ]


def test_the_tokenizer_of_words_drops_those_that_it_lacks():
    tokenizer = open_tokenizer(WordTokenizer.describe(["dog", "草地", "red"]))
    assert tokenizer.encode(["A RED dog, red", "狗在草地上", ""]) == [[2, 0, 2], [1], []]
    assert tokenizer.decode([1, 0]) == "草地 dog"
