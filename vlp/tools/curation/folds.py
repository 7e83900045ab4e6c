"""Heads that are fitted on cached features, so that each caption meets one that never saw it."""

from collections import Counter
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vlp.data.limits import BadSample
from vlp.data.shards.reader import ShardReader
from vlp.errors import InputError, VlpError
from vlp.inference import Model
from vlp.models.heads.adapter import AdapterSpec
from vlp.models.heads.token_head import HeadSpec, TokenHead
from vlp.models.io.model_folder import run_of
from vlp.models.network import Network
from vlp.text.idf import Idf
from vlp.text.tokenizers.whole_words import WordTokenizer
from vlp.text.tokens import Tokens
from vlp.text.words import content_words
from vlp.tools.curation.survey import Survey
from vlp.tools.run_data import local_corpus
from vlp.tools.scan import Scan
from vlp.utils import console, devices, rng

_MOST_SAMPLES = 200_000
_LEAST_CAPTIONS, _MOST_WORDS = 3, 20_000
_ADAPTER = AdapterSpec(width=512)
_BATCH, _EPOCHS, _LEAST_STEPS, _MOST_STEPS = 256, 32, 100, 3000
_RATE, _DECAY = 3e-3, 2.0
_PROBED_SAMPLES = 256
_HALF_TRUSTED = 30  # A word in so many captions keeps half of its score.


class _CautiousIdf(Idf):
    """Weights that pull a rare word's score towards 0, since a few captions teach it badly."""

    def targets(self, bags: Tokens, weighted: bool = True, known_only: bool = True) -> Tensor:
        counts = self.frequency[bags.ids]
        return super().targets(bags, weighted, known_only) * counts / (counts + _HALF_TRUSTED)


def may_have_seen(model: Model, survey: Survey) -> bool:
    """Whether a model may have trained on this data. Only its run's shards can clear it."""
    if not (run := run_of(Path(model.name))):
        return Path(model.name).expanduser().is_dir()  # A published name has not.
    probed = islice(survey.blocks.catalog.entries(shuffled=True), _PROBED_SAMPLES)
    signs: set[object] = {
        sign for e in probed for sign in (e.name, (e.image.size, *e.captions[:1]))
    }
    with suppress(VlpError, OSError, BadSample):
        corpus = local_corpus(run, needs_captions=False)
        if corpus is None or corpus.samples > _MOST_SAMPLES:
            return True
        reader = ShardReader(corpus.shards)
        for sample in (reader.read(*place) for place in reader.places()):
            source = str(sample.metadata().get("source"))
            if source in signs or (len(sample.image), *sample.captions()[:1]) in signs:
                return True
        return False
    return True


def assigned(groups: np.ndarray, count: int) -> np.ndarray:
    """Return each sample's fold, which is the same throughout a group of copies."""
    return (rng.uniform(rng.key(0, "fold"), groups)[:, 0] * count).astype(np.int64)


def fit(scan: Scan, folds: np.ndarray, count: int) -> list[Model]:
    """Return a model for each fold: the scan's tower, with a head fitted on the other folds."""
    model = scan.extractor.model
    share = _MOST_SAMPLES / len(folds)
    is_used = rng.uniform(rng.key(0, "fitted"), np.arange(len(folds)))[:, 0] < share
    rows, captions, numbers = [], [], []
    for entries, _, features in scan.with_pooled():
        chosen = [n for n, e in enumerate(entries) if e.captions and is_used[scan.numbers[n]]]
        rows.append(features[chosen])
        captions += [entries[n].captions for n in chosen]
        numbers.append(scan.numbers[chosen])
    features, fold_of = torch.cat(rows), folds[np.concatenate(numbers)]
    counts = Counter(w for texts in captions for text in texts for w in content_words(text))
    common = [word for word, n in counts.most_common(_MOST_WORDS) if n >= _LEAST_CAPTIONS]
    if not common or len({*fold_of}) < 2:
        raise InputError(f"{scan.blocks.source} has too few captions to fit a head on.")
    spec = HeadSpec(tokenizer=WordTokenizer.describe(sorted(common)), adapter=_ADAPTER)
    form = spec.text_form()
    bags = [[sorted({*row[: form.room]}) for row in form.content(texts)] for texts in captions]
    models = []
    with devices.kept_generators(), console.progress("fitting heads", count) as bar:
        for fold in range(count):
            devices.seed_generators(rng.key(0, "head", fold))
            others = np.flatnonzero(fold_of != fold)
            network = Network(model.network.image, head=spec).to(model.device)
            assert network.head is not None
            _train(network.head, features[others].to(model.device), [bags[n] for n in others])
            models.append(Model(network, model.device, model.name))
            bar.advance()
    return models


@torch.enable_grad()
def _train(head: TokenHead, features: Tensor, bags: list[list[list[int]]]) -> None:
    """Train as `cpu/head` does, but on all of an image's captions at each visit."""
    assert head.adapter is not None
    every = Tokens.pack([bag for own in bags for bag in own])
    head.idf.assign(len(every), every.ids.bincount(minlength=len(head.bias)))
    head.adapter.standardise.fit(features)
    with torch.no_grad():
        head.weight.mul_(0.02)
        head.bias.copy_(head.log_prior())
    matrices, vectors = (
        [p for p in head.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False)
    )
    groups = [{"params": matrices, "weight_decay": _DECAY}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, _RATE, fused=True)
    steps = min(_MOST_STEPS, max(_LEAST_STEPS, _EPOCHS * len(bags) // _BATCH))
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, _RATE, steps, pct_start=0.1, cycle_momentum=False
    )
    targets = [[token for bag in own for token in bag] for own in bags]
    for _ in range(steps):
        rows = torch.randperm(len(bags))[:_BATCH].tolist()
        drawn = Tokens.pack([targets[row] for row in rows]).to(features.device)
        (head(features[rows], drawn) / len(rows)).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    cautious = _CautiousIdf(len(head.bias)).to(features.device)
    cautious.load_state_dict(head.idf.state_dict())
    head.idf = cautious
