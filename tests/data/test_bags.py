"""`SubwordBags` in stock webdataset pipelines, against open_clip's tokenizer."""

import copy
import pickle

import pytest
import torch
import webdataset as wds
from open_clip.tokenizer import SimpleTokenizer
from torch.utils.data import DataLoader

from tests.support.data import shard_of
from vlp.data import SubwordBags
from vlp.errors import InputError
from vlp.objectives import SuperClassLoss

CAPTIONS = ["a dog and a dog", "Crème brûlée &amp; tea", "", " ".join(map(str, range(200)))]


@pytest.fixture(scope="module")
def expected():
    encode = SimpleTokenizer().encode

    def padded_bags(room, length=None):
        bags = [sorted(set(encode(caption)[:room])) for caption in CAPTIONS]
        length = length or max(map(len, bags))
        return [bag + [-1] * (length - len(bag)) for bag in bags]

    return padded_bags


@pytest.fixture
def source(tmp_path):
    return wds.WebDataset(str(shard_of(tmp_path / "0.tar", CAPTIONS)), shardshuffle=False)


def test_stock_collations_stack_the_bags(source, expected):
    stage = pickle.loads(pickle.dumps(SubwordBags()))
    samples = source.compose(stage).to_tuple("bag")
    ((by_torch,),) = DataLoader(samples, batch_size=4, num_workers=1)
    ((by_webdataset,),) = samples.batched(4)
    assert by_torch.tolist() == by_webdataset.tolist() == expected(75, 77)
    assert by_torch.dtype == torch.int64


def test_it_follows_batched_tuples_and_counts_cut_captions(source, expected, capsys):
    batches = source.decode("pil").to_tuple("png", "txt").batched(4)
    ((images, captions, bags),) = batches.compose(SubwordBags(1, context_length=None))
    assert len(images) == 4 and captions == CAPTIONS and bags.tolist() == expected(None)
    assert not capsys.readouterr().err
    ((_, _, bags),) = batches.compose(short := SubwordBags(1, context_length=7))
    assert bags.tolist() == expected(5, 7) and short.captions_cut == 2
    assert "cut to 7 tokens" in capsys.readouterr().err


def test_the_loss_is_the_same_from_bags_and_from_captions(source):
    batches = source.decode("pil").compose(SubwordBags()).to_tuple("txt", "bag").batched(4)
    ((captions, bags),) = batches
    features = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    criterion = SuperClassLoss(8)
    twin = copy.deepcopy(criterion)
    assert criterion(features, bags).item() == twin(features, captions).item() > 1


def test_markers_fit_the_length_and_the_sample_is_not_changed():
    sample = {"txt": "dog cat cow"}
    (tagged,) = SubwordBags(output="ids", context_length=5, markers=True)([sample])
    assert tagged["ids"].tolist() == [1929, 2368, 9706, 49406, 49407] and "ids" not in sample


@pytest.mark.parametrize(
    ("keywords", "sample", "message"),
    [
        ({}, {"jpg": b"", "text": "a"}, "Set key to one of: 'jpg', 'text'"),
        ({}, (b"", "a"), "Set key to one of: 0, 1"),
        ({"key": "json"}, {"json": {"caption": "a"}}, "holds a dict"),
        ({"context_length": None}, {"txt": "a"}, "after `batched`"),
        ({"context_length": 2}, {}, "Bad value context_length=2"),
        ({"tokenizer": "bert"}, {}, "no tokenizer 'bert'"),
    ],
)
def test_errors_say_what_to_change(keywords, sample, message):
    with pytest.raises(InputError, match=message):
        list(SubwordBags(**keywords)([sample]))
