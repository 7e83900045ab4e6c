"""An export's `tokenizer.json` gives the ids that vlp's own tokenizers do."""

import html

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from tests.support import pretrained
from vlp.export.onnx_folder import tokenizer_file
from vlp.text.stop_words import StopWords
from vlp.text.tokenizers import describe
from vlp.text.tokenizers.whole_words import WordTokenizer
from vlp.text.tokens import TextForm

PIECES = [
    *["red", "Dog", "of", "it's", "don’t", "“so”", "CAFÉ", "café", "ΟΔΟΣ", "straße", "İz"],
    *[
        "🍎",
        "👩‍🍳",
        "牛奶",
        "ＸＬ",
        "ﬁ",
        "1,5",
        "42",
        "&amp;",
        "a_b",
        "-",
        "!?",
        ".",
        " ",
        "  ",
        "\t",
        "\n",
    ],
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=14).map(" ".join)


def ids_of(form):
    tokenizer = Tokenizer.from_str(tokenizer_file.build(form).to_str())
    repairs = str.maketrans(tokenizer_file.repairs())

    def encode(text):
        repaired = html.unescape(text).translate(repairs)
        return tokenizer.encode(repaired if tokenizer_file.needs_repairs(form) else text).ids

    return encode


@pytest.fixture(scope="module")
def sequences(tmp_path_factory, siglip):
    pretrained.wordpiece().save_pretrained(folder := tmp_path_factory.mktemp("wordpiece"))
    bert = describe(f"hf:{folder}")
    cleaned = [bert.model_copy(update={"clean": c}) for c in ("canonicalize", "lower_only")]
    specs = [
        describe("clip"),
        describe(siglip),
        describe("hf:google/siglip-base-patch16-224"),
        bert,
        *cleaned,
    ]
    return [(form := TextForm("sequence", 20, tokenizer=spec), ids_of(form)) for spec in specs]


@pytest.fixture(scope="module")
def bags():
    stop = StopWords(frozenset({"of", "it's"}))
    words = WordTokenizer.describe(["red", "dog", "of", "café", "οδος", "牛奶", "42", "xl"])
    forms = [TextForm("bag", None, stop), TextForm("bag", None, None, words)]
    return [(form, ids_of(form)) for form in (*forms, TextForm("bag", None, stop, words))]


@pytest.mark.slow
@given(TEXTS)
def test_a_sequence_is_cleaned_split_wrapped_and_cut_alike(sequences, text):
    for form, encode in sequences:
        assert encode(text) == form([text]).ids.tolist(), form.tokenizer.name


@given(TEXTS)
def test_a_bag_has_the_same_ids(bags, text):
    for form, encode in bags:
        assert [each for each in encode(text) if each < form.size] == form.content([text])[0]
