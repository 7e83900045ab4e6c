"""Input far beyond real use is refused with its limit. `eval/speed limits` times each refusal."""

import pytest
from braceexpand import braceexpand
from hypothesis import given
from hypothesis import strategies as st

from eval.speed import oversized
from tests.support.data import captions_by_source, write
from tests.support.running import refused, vlp
from vlp.config import recipe_files
from vlp.data.shards import addresses

LIMITS = {
    "json_line": "over 16,777,216 characters",
    "caption": "the limit is 100,000 characters",
    "nested_anchors": "the limit of 200,000 values",
    "looping_anchor": "the limit of 200,000 values",
    "brace_range": "1,000,000,000 files, and the limit is 1,000,000",
    "batch_size": "less than or equal to 4194304",
    "xlsx_cell": "a cell of over 16,777,216 bytes",
}


@pytest.mark.slow
@pytest.mark.parametrize("case", oversized.REFUSED)
def test_a_refusal_names_its_limit(case, tmp_path):
    assert LIMITS[case] in refused(*oversized.REFUSED[case](tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("case", oversized.READ)
def test_a_padded_file_reads_as_a_plain_one(case, tmp_path):
    vlp(*oversized.READ[case](tmp_path))
    assert set(captions_by_source(tmp_path / "out")["a.jpg"]) == {"a cat"}


def test_a_long_line_is_refused_whatever_the_files_name(tmp_path):
    words = oversized.REFUSED["json_line"](tmp_path)
    renamed = words[2].rename(tmp_path / "rows.json")
    assert LIMITS["json_line"] in refused(*words[:2], renamed, *words[3:])


def test_a_date_is_a_folders_name_and_anchors_still_work(tmp_path):
    text = "run_dir: 2026-13-45\ninit_from: 2026-01-02\na: &a {b: 1}\nc: {<<: *a, d: 2}"
    assert recipe_files.read_yaml(write(tmp_path / "a.yaml", text)) == {
        "run_dir": "2026-13-45",
        "init_from": "2026-01-02",
        "a": {"b": 1},
        "c": {"b": 1, "d": 2},
    }
    assert "not valid YAML" in refused("train", write(tmp_path / "a.yaml", "a: !!int b"))


patterns = st.recursive(
    st.sampled_from(["a", "{1..3}", "{09..02}", "{a..d}", "{1..9..4}", "{-1..1}"]),
    lambda inner: st.lists(inner, min_size=2, max_size=3).flatmap(
        lambda parts: st.sampled_from(["".join(parts), "{" + ",".join(parts) + "}"])
    ),
    max_leaves=4,
)


@given(patterns)
def test_a_pattern_is_counted_as_it_expands(pattern):
    assert addresses._expanded_count(pattern) == len(list(braceexpand(pattern)))
