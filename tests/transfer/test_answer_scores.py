"""VQA accuracy, multiple choice, yes/no F1 and CIDEr, by worked examples and by peers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocoevalcap.cider.cider import Cider
from sklearn.metrics import f1_score

from vlp.data.limits import BadSample
from vlp.data.sources.dialogues import question
from vlp.evaluate.metrics import cider, vqa_answers
from vlp.evaluate.tasks import vqa

CHOICES = ["a dog", "a cat", "B", "two birds"]


@pytest.mark.parametrize(
    ("matches", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)]
)
def test_vqa_accuracy(matches, score):
    told = {"question": "Q?", "answers": [{"answer": "2"}] * matches + ["3"] * (10 - matches)}
    assert vqa.report([question(told)], ["Two."])["metrics"]["vqa_accuracy"] == pytest.approx(score)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The Dog.", "dog"),
        ("t-shirt", "t shirt"),
        ("1,000", "1000"),
        ("3.5 feet!", "3.5 feet"),
        ("ten\tcats, an owl", "10 cats owl"),
        ("dont know", "don't know"),
        ("well", "well"),
    ],
)
def test_normalising(text, expected):
    assert vqa_answers.normalised(text) == expected


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("b", "B"),
        ("(D) two birds", "D"),
        ("The answer is A.", "A"),
        ("Cat", "B"),
        ("A bird", None),
        ("E", None),
    ],
)
def test_reading_a_choice(text, letter):
    assert vqa_answers.chosen_letter(text, CHOICES) == letter


def test_the_right_choice_may_be_a_number_a_letter_or_its_text():
    told = {"question": "Q?", "choices": CHOICES}
    assert [question(told | {"answer": each}).answers for each in (3, "D", "two birds")] == [
        ["D"]
    ] * 3
    with pytest.raises(BadSample, match="none of them"):
        question(told | {"answer": 4})


def test_true_answers_score_1():
    told = [
        {"question": "How many?", "answers": ["two"] * 10},
        {"question": "Which?", "options": CHOICES, "answer": 1},
        {"text": "Is there a dog?", "label": "yes"},
        {"question": "Is there a cat?", "answer": False},
    ]
    questions = list(map(question, told))
    found = vqa.report(questions, [each.answers[0] for each in questions])
    assert set(found["metrics"].values()) == {1}
    assert found["questions"] == {
        "exact_match": 4,
        "vqa_accuracy": 1,
        "multiple_choice": 1,
        "yes_no_f1": 2,
    }


@pytest.mark.slow
@given(st.lists(st.tuples(st.booleans(), st.booleans()), min_size=1, max_size=12).filter(np.any))
def test_f1_is_scikit_learns(pairs):
    questions = [question({"question": "Q?", "answer": is_true}) for is_true, _ in pairs]
    said = ["Yes, there is. Not two." if yes else "There is not." for _, yes in pairs]
    found = vqa.report(questions, said)["metrics"]["yes_no_f1"]
    assert found == pytest.approx(f1_score(*zip(*pairs, strict=True)))


SENTENCE = st.lists(
    st.sampled_from(["a", "dog", "runs", "on", "grass"]), min_size=1, max_size=12
).map(" ".join)


@given(
    st.lists(
        st.tuples(SENTENCE, st.lists(SENTENCE, min_size=1, max_size=4)), min_size=2, max_size=6
    )
)
def test_cider_is_pycocoevalcaps(images):
    captions, references = zip(*images, strict=True)
    _, expected = Cider().compute_score(
        dict(enumerate(references)), {n: [c] for n, c in enumerate(captions)}
    )
    assert cider.cider(captions, references) == pytest.approx(expected)


def test_ciders_words():
    found = cider.words("A man's dog isn't 1,000 t-shirts , (really).")
    assert found == ["a", "man", "'s", "dog", "is", "n't", "1,000", "t-shirts", "really"]
