import open_clip
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vlp.text import tokenizer
from vlp.text.tokens import TextForm

PEER = open_clip.SimpleTokenizer()
AWKWARD = [
    "A café in São Paulo, naïve FAÇADE",
    "cafe\u0301 with its accent apart",
    "dog 🐶 family 👨‍👩‍👧 flag 🇯🇵 ✅",
    "Fish &amp; chips &lt;b&gt; &amp;amp; &#39;quoted&#39; &nbsp;&eacute;",
    "Собака бежит по траве",
    "草の上を走る犬 一只狗 개가 달린다",
    "كلب يركض कुत्ता दौड़ रहा है สุนัข",
    "mojibake: cafÃ© â€œquotedâ€\x9d",
    "it's they'RE we'll DON'T ’curly’ İstanbul ſ'ſ",
    "007 ½ ２０２４ x² 3.14",
    "tabs\tand\nlines\r\n\x1c and \x00 nul \x1b[31mcolour",
    "<start_of_text> inside <END_OF_TEXT>!<end_of_text>",
    "wow!!! ! ...",
    "",
    "   ",
]


@pytest.mark.parametrize("text", AWKWARD)
def test_ids_are_open_clips(text):
    assert tokenizer.encode([text]) == [PEER.encode(text)]


@pytest.mark.slow
@settings(max_examples=400)
@given(st.text(max_size=40) | st.text(st.characters(max_codepoint=127), max_size=60))
def test_ids_are_open_clips_on_any_text(text):
    assert tokenizer.encode([text]) == [PEER.encode(text)]


@pytest.mark.slow
def test_ids_are_open_clips_on_all_flickr8k_captions(real_data):
    files = real_data("flickr8k").glob("*.token.txt")
    captions = [line.partition("\t")[2] for file in files for line in file.read_text().splitlines()]
    assert len(captions) == 35_000
    assert tokenizer.encode(captions) == [PEER.encode(caption) for caption in captions]


def test_a_sequence_is_open_clips_row_without_its_padding():
    texts = ["a dog", "word " * 75, "word " * 76, ""]
    tokens = TextForm("sequence")(texts)
    assert (tokens.sizes, tokens.cut) == ((4, 77, 77, 2), 1)
    for row, padded in zip(tokens.ids.split(tokens.sizes), PEER(texts), strict=True):
        assert row.tolist() == padded[: len(row)].tolist()


def test_a_bag_holds_each_content_token_once_and_keeps_token_zero():
    bags = TextForm("bag")(["dog dog a dog", "", "!é"])
    first, empty, _ = bags.ids.split(bags.sizes)
    assert first.tolist() == sorted(PEER.encode("a dog"))
    assert len(empty) == 0
    assert 0 in TextForm("bag")(["!$"]).ids  # CLIP's pad id is also a real token
