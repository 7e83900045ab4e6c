"""Fit what a model learns from held-out images: its tags' calibration and its head's weight."""

from collections import Counter

import torch
import torch.nn.functional as F
from torch import Tensor

from vlp import distributed
from vlp.data.images.picture import Picture
from vlp.data.limits import BadSample
from vlp.inference import Model
from vlp.models.heads.token_head import TokenHead
from vlp.models.heads.word_scorer import EVERYWHERE, WordScorer, token_words
from vlp.models.io.model_folder import network_weights
from vlp.models.io.weights import named_tensors
from vlp.models.network import Network
from vlp.objectives.base import Objective
from vlp.text import words
from vlp.utils import devices

_MOST_WORDS = 4000
_MOST_CAPTIONS = 4000
_FITTED = ("head.calibration.", "joint.head_weight")


def calibrated(objective: Objective, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy of the run's weights with those fits. Every rank calls this.

    No step reads them, so they are made only for weights that are scored or saved.
    """
    if not objective.inputs.held_out:
        return weights
    with devices.kept_generators():
        fitted = distributed.on_leader(lambda: _fit(objective, weights))
    return weights and weights | fitted


@torch.no_grad()
def _fit(objective: Objective, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    spec = objective.network.spec
    network = Network.from_weights(spec, network_weights(weights), None, spec.tower_modules)
    model = Model(network, objective.context.device)
    features, captions = _held_out(objective, model)
    assert network.head is not None
    if captions:
        _fit_tags(network.head, features, captions)
    if captions and network.joint and network.joint.head_weight is not None:
        network.joint.head_weight.copy_(_head_weight(model, features, captions))
    tensors = named_tensors(network).items()
    return {f"network.{name}": t.cpu() for name, t in tensors if name.startswith(_FITTED)}


def _held_out(objective: Objective, model: Model) -> tuple[Tensor, list[list[str]]]:
    """Return the head's features of each held-out image that decodes, and its captions."""
    inputs = objective.inputs
    assert inputs.held_out is not None
    rows, captions = [], []
    for sample, texts in inputs.held_out.samples(objective.context.corpus):
        try:
            rows.append(
                torch.tensor(inputs.features.features(sample))
                if inputs.features
                else model.view(Picture(sample.image))
            )
        except BadSample:
            continue
        captions.append(texts)
    if not rows:
        return torch.empty(0), []
    if inputs.features:
        return torch.stack(rows).to(model.device), captions
    return torch.cat([*map(model.head_features, torch.stack(rows).split(64))]), captions


def _fit_tags(head: TokenHead, features: Tensor, captions: list[list[str]]) -> None:
    calibration = head.calibration
    assert calibration is not None
    # Words that no held-out caption uses must count too, or rare words would seem common.
    known = [*filter(words.is_content_word, token_words(head))]
    odds = WordScorer(head, known).log_odds.tolist()
    commonest = [word for word, _ in Counter(dict(zip(known, odds, strict=True))).most_common()]
    names = list(dict.fromkeys([*(head.spec.calibrated or []), *commonest[:_MOST_WORDS]]))
    scorer = WordScorer(head, names)
    if not (chosen := scorer.known).any():
        return
    is_used = words.used(captions, names).to(features.device)
    calibration.fit(
        scorer.scores(features)[:, chosen],
        scorer.log_odds[chosen],
        scorer.rows[chosen],
        is_used[:, chosen],
    )
    is_tag = chosen & chosen.new_tensor([*map(words.is_content_word, names)])
    is_tag &= scorer.log_odds.sigmoid() < EVERYWHERE
    calibration.note_precisions(scorer.probabilities(features)[:, is_tag], is_used[:, is_tag])


def _head_weight(model: Model, features: Tensor, captions: list[list[str]]) -> Tensor:
    """Return the weight under which each caption is likeliest to pick out its own image."""
    joint, head = model.network.joint, model.network.head
    assert joint is not None and head is not None
    each = max(1, _MOST_CAPTIONS // len(captions))
    texts = [text for listed in captions for text in listed[:each]]
    owners = torch.repeat_interleave(torch.tensor([len(listed[:each]) for listed in captions]))
    scores = torch.stack(
        [
            model.vectors_of(part, texts).double() @ part.image_vectors(features).cpu().double().T
            for part in (joint, head)
        ]
    )
    # Each starts at a spread of 1. The penalty keeps the fit finite where all pairs are found.
    spreads = scores.std(2).mean(1).clamp_min(1e-9)
    log_weights = torch.zeros(2, dtype=torch.float64, requires_grad=True)

    def loss() -> Tensor:
        with torch.enable_grad():
            logits = torch.tensordot(log_weights.exp() / spreads, scores, 1)
            total = F.cross_entropy(logits, owners) + log_weights.square().sum() / len(texts)
            (log_weights.grad,) = torch.autograd.grad(total, log_weights)
        return total

    torch.optim.LBFGS([log_weights], max_iter=50, line_search_fn="strong_wolfe").step(loss)
    of_cosine, of_head = log_weights.exp() / spreads
    return of_head / of_cosine
