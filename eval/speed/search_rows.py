"""A query on an opened index, beside the few lines of NumPy that one would otherwise write."""

import numpy as np
import torch
import torch.nn.functional as F
import workloads
from measure import Row, Settings, race

import vlp
from vlp.data.images.file_slice import FileSlice
from vlp.data.sources.catalog import Entry
from vlp.evaluate.runner import model_identity
from vlp.models.heads.contrastive import JointSpec
from vlp.models.image.encoder import ImageSettings, from_library
from vlp.models.network import Network
from vlp.models.text.encoder import TextSettings
from vlp.tools import embedding_files, open_index, parquet

_WIDTH = 256
_TOP = 10


def search(settings: Settings) -> list[Row]:
    """Time texts against 100,000 made-up vectors, with the text tower of `cpu/lit-dinov2`.

    Its weights are random, since they change no time. Both sides encode the text.
    """
    torch.manual_seed(0)
    joint = JointSpec(text=TextSettings(layers=2, width=256, heads=4), embed_dim=_WIDTH)
    tower = from_library("timm:resnet10t", ImageSettings(size=32), pretrained=False)
    model = vlp.Model(Network(tower, joint=joint), torch.device("cpu"))
    count = 1000 if settings.quick else 100_000
    vectors = F.normalize(torch.randn(count, _WIDTH)).numpy()
    entries = [
        Entry(f"{n}.jpg", FileSlice("", 0, 0), [f"item {n}"], None, {"sku": n}, [n], {})
        for n in range(count)
    ]
    embedding_files.write(
        path := workloads.new_folder(settings) / "index.parquet",
        [(entries, {embedding_files.EMBEDDING: vectors})],
        {embedding_files.EMBEDDING: _WIDTH},
        parquet.TypedColumns((each.extras for each in entries), ()),
        {"features": "embedding", "model": model_identity(model)},
    )
    index = open_index(model, path)
    texts = [f"a carton of {number} litres of organic oat milk" for number in range(100)]

    def ours() -> list[list[str]]:
        return [[hit.key for hit in index.search(text, top=_TOP).hits] for text in texts]

    def by_numpy(query: np.ndarray) -> list[str]:
        scores = vectors @ query
        best = np.argpartition(-scores, _TOP)[:_TOP]
        return [entries[row].name for row in best[np.argsort(-scores[best])]]

    def peer() -> list[list[str]]:
        # Encoding all texts first keeps torch's idle threads out of NumPy's way.
        return [*map(by_numpy, [model.encode_texts(text)[0].numpy() for text in texts])]

    if ours() != peer():
        raise RuntimeError("search finds other hits than its peer.")
    row = race("search", "NumPy", len(texts), ours, peer, 1 if settings.quick else 7)
    row.details.update(items=count, milliseconds=round(1000 / row.ours, 2))
    return [row]


ROWS = {"search": search}
