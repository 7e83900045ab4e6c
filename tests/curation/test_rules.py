"""The filter's rules that need no model."""

import csv
import json
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.support.data import captions_by_source, encoded, jpeg, tree, write, write_tar
from tests.support.running import refused, vlp
from tests.support.sources import json_lines
from vlp.data.sources.groups import group_in
from vlp.tools.curation import balance
from vlp.tools.curation.caption_kinds import junk_kind, script_of
from vlp.tools.curation.rules import all_but_best

JUNK = {
    "file-name": [
        "IMG_0042.JPG",
        "my holiday.png",
        "DSC01234",
        "Screen Shot 2019-03-04 at 10.22.31 AM",
        "Screenshot 2020-01-02 at 10.11.12",
    ],
    "url": ["https://example.com/a", "see www.example.org", "example.com/shop"],
    "markup": ["<p>a dog</p>", "a&nbsp;dog", "{{ product.title }}", "[b]a dog[/b]", "a<br/>dog"],
    "boilerplate": [
        "Image 3",
        "untitled",
        "[object Object]",
        "OLYMPUS DIGITAL CAMERA",
        "Stock Photo - Royalty Free Image",
        "Click here to enlarge",
        "no caption",
        "12345",
        "© Acme",
    ],
    None: [
        *[
            "a photo of a dog",
            "Dog",
            "3 < 4 and 5 > 2",
            "Milk 1.5% 1l",
            "一只狗",
            "A logo on a red cap",
        ],
        *[
            "a test tube",
            "Salt & pepper",
            "A black dog runs on a beach. Photo by Jo, all rights reserved",
            "A man waits to shop nowhere",
            "Picture 1984 cinema poster",
        ],
    ],
}


@pytest.mark.parametrize("kind", JUNK)
def test_kinds_of_junk(kind):
    assert {text: junk_kind(text) for text in JUNK[kind]} == dict.fromkeys(JUNK[kind], kind)


def test_scripts():
    texts = ["a café", "Собака на BMW", "一只狗", "犬が走る", "강아지", "كلب", "ᚠᚢᚦ"]
    names = ["Latin", "Cyrillic", "Han", "Japanese", "Hangul", "Arabic", "Other"]
    assert [*map(script_of, texts)] == names


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Shards in which each sample but `good` has one fault. `test/` is beside them."""
    folder = tmp_path_factory.mktemp("mixed")
    images = {
        "tiny": jpeg(1, (9, 30)),
        "long": jpeg(2, (200, 20)),
        "blank": encoded(Image.new("RGB", (40, 40), "teal")),
        "twin": jpeg(3, (40, 40)),
        "twin2": jpeg(3, (40, 40)),
    }
    captions = {"junk": ["IMG_1.jpg"], "half": ["<b>new</b>", "a grey cat"], "short": ["dog"]}
    captions |= {"russian": ["серая кошка"], "same": ["For sale now"], "same2": ["for  sale now"]}
    fields = {
        "low": {"similarity": 0.1},
        "unknown": {"similarity": None},
        "nsfw": {"tag": {"a": "X"}},
    }
    rows = []
    for number, name in enumerate(["good", "leaked", *images, *captions, *fields]):
        write(folder / f"{name}.jpg", images.get(name) or jpeg(number + 10, (40, 40)))
        row = {"image": f"{name}.jpg", "caption": captions.get(name, [f"a picture called {name}"])}
        rows.append(
            row
            | {"similarity": 0.3, "tag": {"a": "ok"}, "uid": f"{number:032x}"}
            | fields.get(name, {})
        )
    write(folder / "test/other name.jpg", (folder / "leaked.jpg").read_bytes())
    source = write(folder / "rows.jsonl", json_lines(rows))
    vlp("shards", "build", source, "--caption-column", "caption", "--out", folder / "shards")
    return folder / "shards"


def decisions_of(result):
    with open(result["scores"], encoding="utf-8", newline="") as file:
        return {(row["source"][:-4], row["decision"]) for row in csv.DictReader(file)}


@pytest.mark.parametrize(
    ("flags", "dropped"),
    [
        (["--min-side", 10], {"tiny": "tiny image"}),
        (["--max-aspect", 4], {"long": "extreme shape"}),
        (["--drop-blank"], {"blank": "blank image"}),
        (["--drop-junk", "file-name"], {"junk": "junk: file-name"}),
        (["--min-words", 2], {"short": "too few words"}),
        (["--max-repeats", 1], dict.fromkeys(["same", "same2"], "repeated caption")),
        (["--scripts", "latin"], {"russian": "another script"}),
        (["--drop-text", "good", "pic"], {"good": "matches a text"}),
        (
            ["--rule", "similarity >= 0.28"],
            {"low": "fails similarity >= 0.28", "unknown": "no similarity"},
        ),
        (["--rule", "tag.a!=x"], {"nsfw": "fails tag.a!=x"}),
        (["--drop-shared", "TEST"], {"leaked": "shared with another set"}),
    ],
)
def test_a_rule_drops_its_samples_alone_and_gives_its_reason(flags, dropped, mixed, tmp_path):
    before, flags = tree(mixed), [mixed.parent / "test" if f == "TEST" else f for f in flags]
    result = vlp("shards", "filter", mixed, *flags, "--out", tmp_path)
    assert {pair for pair in decisions_of(result) if pair[1] != "kept"} == {*dropped.items()}
    assert result["dropped"] == Counter(dropped.values())
    source = captions_by_source(mixed)
    assert captions_by_source(tmp_path) == {
        k: v for k, v in source.items() if k[:-4] not in dropped
    }
    assert tree(mixed) == before


def test_a_bad_caption_goes_alone_where_its_sample_has_another(mixed, tmp_path, capsys):
    result = vlp(
        "shards", "filter", mixed, "--drop-junk", "--drop-identical", "--out", tmp_path / "out"
    )
    assert result["dropped"] == {"junk: file-name": 1, "identical image": 1}
    assert result["dropped_captions"] == {"junk: markup": 1}
    assert {("half", "junk: markup"), ("half", "kept")} <= decisions_of(result)
    assert captions_by_source(tmp_path / "out")["half.jpg"] == ["a grey cat"]
    vlp("shards", "filter", mixed, "--drop-junk", "--selection", tmp_path / "kept.txt")
    assert "stay with their samples: 1" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["kept.txt", "kept.npy", "kept.parquet"])
def test_a_list_that_goes_out_comes_back_in(name, mixed, tmp_path):
    vlp("shards", "filter", mixed, "--min-side", 30, "--selection", listed := tmp_path / name)
    kept, others = (
        {name for name, decision in decisions_of(result) if decision == "kept"}
        for flag in ("--keys", "--drop-keys")
        for result in [vlp("shards", "filter", mixed, flag, listed, "--out", tmp_path / flag[2:])]
    )
    assert (others, len(kept)) == ({"tiny", "long"}, 14)
    if name == "kept.npy":  # This is how DataComp's own scripts write and read a subset.
        expected = np.array([(0, n) for n in range(16) if n not in (2, 3)], np.dtype("u8,u8"))
        np.testing.assert_array_equal(np.load(listed), expected)


def test_a_list_as_people_save_it(mixed, tmp_path, capsys):
    listed = write(
        tmp_path / "mine.txt", f"good.jpg\r\n\r\n {1:032x}\r\ngone.jpg\r\n".encode("utf-16")
    )
    assert vlp("shards", "filter", mixed, "--keys", listed, "--out", tmp_path / "out")["kept"] == 2
    assert "that fit no sample of" in capsys.readouterr().err
    assert "no earlier output" in refused(
        "shards", "filter", mixed, "--drop-blank", "--selection", listed
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "No rule is given"),
        (["--keep", 0.5], "--keep needs a model"),
        (["--drop-similar"], "--drop-similar needs a model"),
        (["--rule", "similarty>0.2"], "Did you mean 'similarity'"),
        (["--rule", "similarity"], "is no rule"),
        (["--rule", "similarity>high"], "which is no number"),
        (["--drop-junk", "urls"], "Did you mean 'url'"),
        (["--min-side", 999], "No sample would be left: tiny image (16)"),
        (["--keys", "nowhere.npy"], "Cannot read the keys"),
    ],
)
def test_refusals(flags, message, mixed, tmp_path):
    assert message in refused("shards", "filter", mixed, *flags, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_the_balance_of_a_worked_example():
    counts = Counter(dog=80, grass=10, kite=6, otter=4)
    assert [balance.cap(counts, share) for share in (0.04, 0.1, 0.11, 0.5)] == [4, 6, 10, 80]
    assert balance.chance(["dog", "grass", "dog"], counts, 6) == pytest.approx(1 - 0.925 * 0.4)
    assert balance.chance(["dog", "otter"], counts, 6) == 1


def test_balancing_keeps_rare_words_and_thins_a_common_one_to_its_cap(tmp_path):
    write(tmp_path / "a.jpg", jpeg(0))
    captions = ["the dog"] * 540 + ["a dog and a kite"] * 30 + ["an otter"] * 40
    for number in range(len(captions)):
        (tmp_path / f"{number}.jpg").hardlink_to(tmp_path / "a.jpg")
    rows = "".join(f"{number}.jpg,{text}\n" for number, text in enumerate(captions))
    source = write(tmp_path / "pairs.csv", "image,caption\n" + rows)
    result = vlp("shards", "filter", source, "--balance", "--selection", tmp_path / "kept.txt")
    kept = Counter(captions[int(name)] for name, each in decisions_of(result) if each == "kept")
    expected = 540 * 40 / 570
    assert abs(kept.pop("the dog") - expected) < 3 * math.sqrt(expected)
    assert kept == {"a dog and a kite": 30, "an otter": 40}


@given(st.lists(st.tuples(st.integers(0, 3), st.booleans(), st.integers(0, 2)), min_size=1))
def test_the_best_of_each_group_is_its_first_with_the_highest_merits(rows):
    best = {
        g: max((n for n, r in enumerate(rows) if r[0] == g), key=lambda n: rows[n][1:])
        for g, *_ in rows
    }
    flags = all_but_best(*map(np.array, zip(*rows, strict=True)))
    assert np.flatnonzero(~flags).tolist() == sorted(best.values())


@pytest.mark.parametrize("name", ["kept.txt", "kept.parquet"])
def test_a_list_still_fits_after_a_copy_has_renumbered_the_samples(name, mixed, tmp_path):
    vlp("shards", "filter", mixed, "--min-words", 2, "--selection", listed := tmp_path / name)
    vlp(
        "shards",
        "filter",
        mixed,
        "--drop-text",
        "good",
        "leaked",
        "--out",
        copy := tmp_path / "copy",
    )
    result = vlp("shards", "filter", copy, "--keys", listed, "--out", tmp_path / "out")
    assert {name for name, each in decisions_of(result) if each != "kept"} == {"short"}


def test_samples_of_one_name_are_told_apart(tmp_path):
    members = [("jpg", jpeg(0)), ("json", '{"source": "a.jpg", "captions": ["%s"]}')]
    captions = ["a dog", "dog"]
    tar = [
        (f"{n}.{e}", c if e == "jpg" else c % t) for n, t in enumerate(captions) for e, c in members
    ]
    shard = write_tar(tmp_path / "shards/0.tar", tar)
    vlp("shards", "filter", shard, "--min-words", 2, "--selection", listed := tmp_path / "kept.txt")
    assert vlp("shards", "filter", shard, "--keys", listed, "--out", tmp_path / "out")["kept"] == 1


def test_a_rule_on_captions_needs_some(tmp_path):
    write(tmp_path / "photos/a.jpg", jpeg(0))
    words = "shards", "filter", tmp_path / "photos", "--out", tmp_path / "out"
    assert "has no captions" in refused(*words, "--drop-junk")


def test_uids_written_beside_new_shards_can_be_written_again(mixed, tmp_path, capsys):
    uids = tmp_path / "kept.npy"
    words = "shards", "filter", mixed, "--rule", "tag.a==X", "--selection", uids
    both = vlp(*words, "--out", tmp_path / "out")
    assert both["kept"] == 1
    assert decisions_of(vlp(*words, "--near-above", 0.9)) == decisions_of(both)
    last = (mixed.parent / "rows.jsonl").read_text().splitlines()[-1]
    assert np.load(uids).tolist() == [(0, int(json.loads(last)["uid"], 16))]
    assert "--near-above does nothing without --drop-near" in capsys.readouterr().err


def test_a_group_may_be_a_nested_field():
    assert group_in({"tag": {"a": 7}}, "tag.a") == group_in({"tag.a": 7}, "tag.a") == "group 7"
    assert group_in({"tag": 7}, "tag.a") is None
