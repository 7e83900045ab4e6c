"""`ShardDataset`, against the training stream and against the tars."""

import json
import pickle
import random
import shutil
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from tests.support.data import damage_images, pairs, read_samples, write, write_tar
from tests.support.running import run
from vlp.data import ShardDataset
from vlp.data.batch import Inputs
from vlp.data.corpus import Corpus, DataSettings
from vlp.data.loader import Layout, load_steps
from vlp.data.stream import Stream
from vlp.data.views import CentreView
from vlp.errors import InputError
from vlp.text import tokenizer
from vlp.text.tokens import TextForm

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def pixels(image):
    return torch.from_numpy(np.array(image))


def with_draws(image):
    draws = [random.random(), np.random.random(), torch.rand(()).item()]
    return torch.tensor([*draws, np.array(image).sum()], dtype=torch.float64)


def loaded(shards, workers=0, **keywords):
    dataset = ShardDataset(shards, with_draws, **{"batch_size": 7, "steps": 15} | keywords)
    loader = DataLoader(dataset, batch_size=None, num_workers=workers)
    batches = [(images.tolist(), captions) for images, captions in loader]
    assert len(batches) == len(loader)
    return batches


@pytest.fixture
def rotten(shards, tmp_path):
    copy = shutil.copytree(shards, tmp_path / "rotten")
    damage_images(copy / "shard-000001.tar", 2)
    return copy


@pytest.mark.parametrize(("rank", "world"), [(0, 1), (1, 3)])
@pytest.mark.parametrize("weights", [None, [3, 1]])
def test_it_gives_the_samples_and_captions_that_training_gets(shards, rotten, rank, world, weights):
    sources = [str(rotten), str(shards / "shard-000000.tar")]
    corpus = Corpus.open(DataSettings(train=sources, weights=weights), True)
    stream = Stream(corpus, Inputs((CentreView(40),), (TextForm("sequence"),)), seed=5)
    dataset = ShardDataset(
        sources,
        pixels,
        batch_size=20,
        steps=12,
        seed=5,
        weights=weights,
        rank=rank,
        world_size=world,
    )
    replaced = 0
    layout = Layout(20, world, rank)
    with load_steps(stream, layout, range(12), torch.device("cpu"), 0, 0) as steps:
        for (expected,), (images, captions) in zip(steps, dataset, strict=True):
            assert torch.equal(images, expected.views[0])
            rows = expected.captions.ids.split(expected.captions.sizes)
            assert captions == [tokenizer.decode(row[1:-1].tolist()) for row in rows]
            replaced += len(expected.damage)
    assert replaced or world > 1


def test_an_epoch_holds_each_sample_once(tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"{number}.tar", pairs(range(10 * number, 10 * number + 10)))
    dataset = ShardDataset(tmp_path, pixels, batch_size=6)
    captions = [caption for _, batch in dataset for caption in batch]
    in_stored_order = [f"picture {number}" for number in range(30)]
    assert sorted(captions) == sorted(in_stored_order) and captions != in_stored_order
    assert len(ShardDataset(tmp_path, pixels, batch_size=8, epochs=2.5)) == 10


@pytest.mark.slow
def test_it_resumes_exactly_with_other_workers_and_ranks(shards):
    whole = loaded(shards)
    assert loaded(shards, workers=2) == whole
    assert loaded(shards, workers=3, start_step=5) == whole[5:]
    assert loaded(shards, start_step=15) == []
    first, second = (loaded(shards, 2, start_step=11, rank=n, world_size=2) for n in range(2))
    assert [(a[0] + b[0], a[1] + b[1]) for a, b in zip(first, second, strict=True)] == whole[11:]
    draws = [draw for images, _ in whole for row in images for draw in row[:3]]
    assert len({round(draw, 6) for draw in draws}) == 3 * 7 * 15
    assert loaded(shards, seed=1)[0] != whole[0]


def test_a_pickled_copy_gives_any_step(shards):
    dataset = pickle.loads(pickle.dumps(ShardDataset(shards, with_draws, batch_size=7)))
    images, captions = dataset.batch(14)
    assert (images.tolist(), captions) == loaded(shards)[14]


RANKS = """
import json, sys, torch.distributed as dist, torch.multiprocessing as mp
from torch.utils.data import DataLoader
from vlp.data import ShardDataset

def main(rank, shards, out):
    dist.init_process_group("gloo", f"file://{out}/store", rank=rank, world_size=2)
    dataset = ShardDataset(shards, lambda image: image.width, batch_size=7, steps=15, start_step=9)
    batches = [captions for _, captions in DataLoader(dataset, batch_size=None, num_workers=2)]
    with open(f"{out}/{rank}.json", "w") as file:
        json.dump(batches, file)
    dist.barrier()
    dist.destroy_process_group()

mp.start_processes(main, tuple(sys.argv[1:]), 2, start_method="fork")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_the_ranks_of_a_process_group_share_each_batch(shards, tmp_path):
    run([sys.executable, write(tmp_path / "ranks.py", RANKS), shards, tmp_path])
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    expected = [captions for _, captions in loaded(shards)[9:]]
    assert [a + b for a, b in zip(first, second, strict=True)] == expected


def test_the_hosts_generators_are_untouched(shards):
    def draws_after(work):
        random.seed(1)
        np.random.seed(1)
        torch.manual_seed(1)
        work()
        return with_draws(0).tolist()

    assert draws_after(lambda: list(ShardDataset(shards, with_draws, batch_size=50))) == (
        draws_after(lambda: None)
    )


def test_labels_and_compressed_shards(labelled_shards, tmp_path):
    dataset = ShardDataset(labelled_shards, pixels, batch_size=40, target="label")
    ((images, labels),) = dataset
    assert dataset.classes == ["blue_circle", "red_star"]
    assert Counter(labels.tolist()) == Counter(int(s["cls"]) for s in read_samples(labelled_shards))
    red, _, blue = images.float().mean((1, 2)).T
    assert (red > blue).long().tolist() == labels.tolist()
    write_tar(tmp_path / "packed/0.tar.gz", pairs(range(9)), "w:gz")
    write_tar(tmp_path / "plain/0.tar", pairs(range(9)))
    assert loaded(tmp_path / "packed", workers=2) == loaded(tmp_path / "plain")


def test_damage_is_reported_once_and_too_much_stops_it(rotten, capsys):
    assert len(list(ShardDataset(rotten, pixels, batch_size=90, steps=5))) == 5
    assert capsys.readouterr().err.count("shard-000001.tar is replaced") == 1
    with pytest.raises(InputError, match=r"12 of 540 samples were damaged.*Raise max_damaged"):
        list(ShardDataset(rotten, pixels, batch_size=90, steps=6))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"batch_size": 0}, "Bad value batch_size=0"),
        ({"steps": 3, "epochs": 1}, "not both"),
        ({"steps": 3, "start_step": 4}, "past the dataset's end at step 3"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "must be below"),
        ({"rank": 0, "world_size": 9}, "leaves some of the 9 without one"),
        ({"target": "labels"}, "Bad value target=labels"),
        ({"target": "label"}, "has no labels"),
        ({"weights": [1, 2]}, "2 weights for 1 sources"),
        ({"lanes": 0}, "Bad value lanes=0"),
        ({"caption_field": "long"}, "Set caption_field to"),
        ({"caption_weights": {"rewrites": 1}}, "^caption_weights names 'rewrites'"),
    ],
)
def test_errors_name_the_argument(shards, keywords, message):
    with pytest.raises(InputError, match=message):
        ShardDataset(shards, pixels, **{"batch_size": 8} | keywords)
