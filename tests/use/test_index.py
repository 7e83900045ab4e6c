"""Search on what `embed` wrote."""

import csv
import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F

import vlp as library
from tests.support.data import write, write_images
from tests.support.running import quick, refused, vlp
from vlp.tools import embed, open_index, search
from vlp.tools.clusters import Clusters


@pytest.fixture(scope="module")
def table(catalogue):
    return catalogue.parent / "catalogue.csv"


@pytest.fixture(scope="module")
def superclip(shards, tmp_path_factory):
    quick(
        "tiny/superclip",
        shards,
        folder := tmp_path_factory.mktemp("both"),
        "objective.vocabulary=seen",
    )
    return folder


def rows_of(table):
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("form", ["index.parquet", "index.npy", "pooled.parquet"])
@pytest.mark.parametrize("name", ["lit", "tower", "frozen_pair", "superclip"])
def test_an_index_ranks_by_the_models_own_scores(name, form, table, tmp_path, request):
    model, rows = library.load(request.getfixturevalue(name), "cpu"), rows_of(table)
    paths = [table.parent / row["image"] for row in rows]
    embed(model, table, tmp_path / form, pooled="pooled" in form)
    index = open_index(model, tmp_path / form)
    unit = F.normalize(model.encode_images(paths))
    queries = [
        ({"text": "a red ring"}, model.score(paths, "a red ring")[:, 0]),
        ({"image": paths[7]}, unit @ unit[7]),
    ]
    for query, scores in queries:
        best = scores.topk(5)
        for result in (index.search(**query, top=5), search(model, table, **query, top=5)):
            assert [hit.key for hit in result.hits] == [rows[n]["image"] for n in best.indices]
            assert [hit.score for hit in result.hits] == pytest.approx(best.values, abs=1e-4)
            assert [hit.columns["sku"] for hit in result.hits] == [
                rows[n]["sku"] for n in best.indices
            ]


def test_the_other_columns_keep_their_values_and_types(lit, tmp_path):
    write_images(tmp_path, "a.jpg", "b.jpg")
    rows = [
        {
            "image": "a.jpg",
            "caption": "x",
            "sku": "007",
            "n": 1,
            "kg": 1,
            "key": "mine",
            "odd": [1],
        },
        {"image": "b.jpg", "caption": "y", "sku": "08", "kg": 0.5, "new": True, "odd": "two"},
    ]
    source = write(tmp_path / "rows.jsonl", "\n".join(map(json.dumps, rows)))
    embed(lit, source, tmp_path / "index.parquet")
    assert pq.read_table(tmp_path / "index.parquet").drop_columns("embedding").to_pydict() == {
        "key": ["a.jpg", "b.jpg"],
        "caption": ["x", "y"],
        "label": [None, None],
        "sku": ["007", "08"],
        "n": [1, None],
        "kg": [1.0, 0.5],
        "key_column": ["mine", None],
        "odd": ["[1]", "two"],
        "new": [None, True],
    }


@pytest.mark.parametrize("name", ["head", "frozen_pair"])
def test_hits_name_their_words_and_keep_to_the_rules(name, table, tmp_path, request):
    model, rows = library.load(request.getfixturevalue(name), "cpu"), rows_of(table)
    words = rows[0]["caption"].split()[-2:]
    tags = model.tag([table.parent / row["image"] for row in rows], words)
    threshold = tags[:, 0].sort().values[[29, 30]].mean().item()
    by_key = {row["image"]: each for row, each in zip(rows, tags.tolist(), strict=True)}
    embed(model, table, tmp_path / "index.npy")
    for data in (table, tmp_path / "index.npy"):
        for rule, is_shown in {"require": True, "exclude": False}.items():
            rules = {rule: words[0], "threshold": threshold, "top": 99}
            hits = search(model, data, " ".join(["a", *words]), **rules).hits
            assert {h.key for h in hits} == {
                k for k, p in by_key.items() if (p[0] > threshold) == is_shown
            }
            for hit in hits:
                shown = {
                    w: p for w, p in zip(words, by_key[hit.key], strict=True) if p >= threshold
                }
                assert (hit.words or {}) == pytest.approx(shown, abs=1e-4)
    assert "never trained on zebra" in refused(
        "search", model.name, table, "red", "--require", "zebra"
    )


def test_a_file_of_queries_gives_a_table_and_a_page_with_pictures(head, table, tmp_path, capsys):
    vlp("embed", head, table, "--out", index := tmp_path / "index.parquet")
    queries = write(
        tmp_path / "queries.txt", "red ring\r\n\r\n=zebra\r\n<b>blue\r\n".encode("utf-16")
    )
    words = "search", head, index, "--queries", queries, "--top", 2, "--out"
    results = vlp(*words, tmp_path / "hits.csv")["results"]
    assert "A query gets no hits" in capsys.readouterr().err
    assert results[0]["hits"] == vlp("search", head, index, "red ring", "--top", 2)["hits"]
    rows = rows_of(tmp_path / "hits.csv")
    assert [row["query"] for row in rows] == [
        "red ring",
        "red ring",
        "'=zebra",
        "<b>blue",
        "<b>blue",
    ]
    assert rows[0]["sku"] == results[0]["hits"][0]["columns"]["sku"]
    vlp(*words, tmp_path / "hits.csv")
    vlp(*words, tmp_path / "hits.html")
    page = (tmp_path / "hits.html").read_text()
    assert (page.count("<img"), "<b>blue" in page) == (4, False)
    assert "is no earlier output" in refused(*words, table)


def test_an_index_of_another_model_or_a_damaged_one_is_refused(lit, tower, table, tmp_path):
    vlp("embed", lit, table, "--out", index := tmp_path / "index.npy")
    assert "embedded by another model" in refused("search", tower, index, "red")
    assert "add --image-size 32" in refused("search", lit, index, "red", "--image-size", 48)
    assert "--where would have no effect" in refused("search", lit, index, "red", "--where", "a=b")
    assert "no SuperClass head" in refused("search", lit, index, "red", "--require", "red")
    np.save(tmp_path / "mine.npy", np.zeros((3, 3)))
    assert "does not say which model" in refused("search", lit, tmp_path / "mine.npy", "red")
    write(index, index.read_bytes()[:-100])
    assert "is damaged" in refused("search", lit, index, "red")


def test_embeddings_as_the_first_release_wrote_them_are_an_index(tower, table, tmp_path):
    vlp("embed", tower, table, "--out", index := tmp_path / "index.npy")
    expected = [(hit["key"], hit["score"]) for hit in vlp("search", tower, index, "red")["hits"]]
    (tmp_path / "index.columns.parquet").unlink()
    assert [(h["key"], h["score"]) for h in vlp("search", tower, index, "red")["hits"]] == expected


def test_an_approximate_search_finds_nearly_all_exact_hits(lit, table, tmp_path, fresh_cache):
    torch.manual_seed(0)
    centres = torch.randn(300, 32)
    vectors = F.normalize(centres.repeat(40, 1) + 0.7 * torch.randn(12_000, 32))
    source = write(tmp_path / "vectors", "")
    for clusters in (
        Clusters(vectors, source),
        Clusters(vectors * 0, source),
    ):  # This one is cached.
        found = 0
        for query in centres[:50]:
            candidates = clusters.candidates(query, 10)
            assert len(candidates) <= 200
            found += torch.isin((vectors @ query).topk(10).indices, candidates).sum()
        assert found >= 0.95 * 500
    vlp("embed", lit, table, "--out", index := tmp_path / "index.parquet")
    exact, near = (
        vlp("search", lit, index, "red", *flag)["hits"] for flag in ([], ["--approximate"])
    )
    assert [hit["key"] for hit in near] == [hit["key"] for hit in exact]
