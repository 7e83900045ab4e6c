import os
import tarfile
from contextlib import nullcontext
from pathlib import Path

# Set before torch loads: parallel tests must not fight over cores, and a result repeats bit for
# bit only in processes that have the same number of threads.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.support import annotated, browser, scenes, wordnet
from tests.support.data import captioned_shards, catalogue_table, class_folders, write
from tests.support.running import train, vlp
from vlp.utils import console

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--rehearse",
        action="store_true",
        help="with no GPU, run on the CPU those GPU tests that take `gpu_device` or `device`",
    )


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other test file, since a GPU machine lacks the packages of many."""
    is_test_file = collection_path.match("test_*.py")
    if config.option.markexpr == "gpu" and is_test_file:
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            parameters = item.callspec.params if hasattr(item, "callspec") else {}
            if config.option.rehearse and parameters.get("device") == "cuda":
                parameters["device"] = "cpu"
            elif not (config.option.rehearse and "gpu_device" in item.fixturenames):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session")
def gpu_device():
    """The device of a test that is marked `gpu`: "cuda", or "cpu" under `--rehearse`."""
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="session", autouse=True)
def own_environment(tmp_path_factory):
    """The user's cache stays untouched."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLP_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[1]))
        yield


@pytest.fixture(autouse=True)
def messages_on_stderr(request):
    """pytest sets up `logging`, so a test that reads stderr would not see vlp's messages there."""
    reads_stderr = {"capsys", "capfd"} & set(request.fixturenames)
    with console.printing() if reads_stderr else nullcontext():
        yield


@pytest.fixture
def fresh_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VLP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    """90 drawn pictures with three captions each, in uneven shards. `train.csv` is beside them."""
    return captioned_shards(tmp_path_factory.mktemp("data"), count=90, shard_samples=25)


@pytest.fixture(scope="session")
def catalogue(tmp_path_factory):
    """Shards of 12 products, grouped by `sku`. `catalogue.csv` is beside them."""
    folder = tmp_path_factory.mktemp("catalogue")
    table = catalogue_table(folder, products=12, photos=5)
    vlp("shards", "build", table, "--group-column", "sku", "--out", folder / "shards")
    return folder / "shards"


@pytest.fixture(scope="session")
def siglip(tmp_path_factory):
    """A tiny SigLIP with random weights, as transformers publishes one."""
    from tests.support import pretrained

    return pretrained.siglip(tmp_path_factory.mktemp("siglip"))


@pytest.fixture(scope="session")
def labelled_shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    classes = class_folders(folder / "classes", [("red", "star"), ("blue", "circle")], 20)
    vlp("shards", "build", classes, "--out", folder / "shards")
    return folder / "shards"


@pytest.fixture(scope="session")
def mask_shards(tmp_path_factory):
    """`images/` and `masks/` are beside them."""
    scenes.scenes(folder := tmp_path_factory.mktemp("masks"), 24, shape=(4, 6))
    write(folder / "masks/classnames.txt", "\n".join(scenes.NAMES))
    vlp(
        "shards",
        "build",
        folder / "images",
        "--masks",
        folder / "masks",
        "--out",
        folder / "shards",
    )
    return folder / "shards"


@pytest.fixture(scope="session")
def box_shards(tmp_path_factory):
    """`instances.json` is beside them."""
    folder = tmp_path_factory.mktemp("boxes")
    vlp("shards", "build", annotated.instances(folder, 20), "--out", folder / "shards")
    return folder / "shards"


@pytest.fixture(scope="session")
def conversation_shards(tmp_path_factory):
    """`conversations.json` is beside them."""
    folder = tmp_path_factory.mktemp("conversations")
    vlp("shards", "build", annotated.conversations(folder, 24), "--out", folder / "shards")
    return folder / "shards"


@pytest.fixture(scope="session")
def shards_for(shards, labelled_shards, mask_shards, box_shards, conversation_shards):
    """The shards that an objective, by its name, trains on."""
    others = {"linear_probe": labelled_shards, "finetune": labelled_shards, "upernet": mask_shards}
    others |= {"maskrcnn": box_shards, "llava": conversation_shards}
    return lambda objective: others.get(objective, shards)


@pytest.fixture(scope="session")
def tower(shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tower") / "run"
    train("tiny/superclass", shards, folder, "train.steps=60")
    return folder


@pytest.fixture(scope="session")
def lit(shards, tower, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lit") / "run"
    train("tiny/lit", shards, folder, f"init_from={tower}")
    return folder


@pytest.fixture(scope="session")
def text_encoder(tmp_path_factory):
    from tests.support import pretrained

    return pretrained.text_encoder(tmp_path_factory.mktemp("text"), "bert")


@pytest.fixture(scope="session")
def start_for(tower, text_encoder):
    """The keys that name the trained models which an objective's tiny recipe needs."""
    frozen = [f"init_from={tower}"]
    needs = dict.fromkeys(("lit", "linear_probe", "llava", "head"), frozen)
    needs["frozen_pair"] = [*frozen, f"model.text={text_encoder}"]
    needs["distil"] = [f"objective.teacher={tower}"]
    return lambda objective: needs.get(objective, [])


@pytest.fixture(scope="session")
def head(shards, start_for, tmp_path_factory):
    folder = tmp_path_factory.mktemp("head") / "run"
    train("tiny/head", shards, folder, *start_for("head"), "optimizer.lr=0.02", "engine.name=torch")
    return folder


@pytest.fixture(scope="session")
def frozen_pair(shards, start_for, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair") / "run"
    keys = [*start_for("frozen_pair"), "optimizer.lr=0.02", "engine.name=torch"]
    train("tiny/frozen_pair", shards, folder, *keys)
    return folder


@pytest.fixture(scope="module")
def opened():
    """A context that opens a page in Chromium, and fails if the page asks for anything."""
    yield from browser.page_opener()


@pytest.fixture(scope="session")
def real_wordnet():
    wordnet.install()


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    """Unpacks a data set by name, or skips the test."""

    def unpack(name):
        archive = Path(os.environ.get("VLP_TEST_DATA", "data"), f"{name}.tar.gz")
        if not archive.exists():
            pytest.skip(f"{archive} is absent; `make test DATA=DIR` names its folder")
        root = tmp_path_factory.getbasetemp() / "real"
        if not (root / name).exists():
            with tarfile.open(archive) as packed:
                packed.extractall(root, filter="data")
        return root / name

    return unpack
