import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from vlp.losses import bag_softmax
from vlp.models.heads import captioner
from vlp.models.heads.captioner import Captioner, CaptionerSpec

WORDS = ["a", "dog", "cat", "runs", "!"]
SPEC = CaptionerSpec(layers=2, heads=2, context_length=7)
CAPTIONS = st.lists(
    st.lists(st.sampled_from(WORDS), max_size=7).map(" ".join), min_size=1, max_size=4
)


def decoder():
    torch.manual_seed(0)
    known = SPEC.text_form()(WORDS).ids.unique()
    model = Captioner(SPEC.model_copy(update={"rows": len(known)}), width=8).double()
    model.vocabulary.choose(known)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def torchs_block(block, x, patches, causal):
    """torch's own decoder layer, on our weights."""
    layer = nn.TransformerDecoderLayer(8, 2, 32, 0.0, "gelu", norm_first=True, bias=False)
    weights = {f"norm{n + 1}.weight": norm.weight for n, norm in enumerate(block.norms)}
    weights |= {"linear1.weight": block.mlp[0].weight, "linear2.weight": block.mlp[2].weight}
    for name, ours in (("self_attn", block.within), ("multihead_attn", block.across)):
        weights[f"{name}.in_proj_weight"] = torch.cat([ours.query.weight, ours.key_value.weight])
        weights[f"{name}.out_proj.weight"] = ours.out.weight
    hidden = torch.ones(len(x), len(x), dtype=torch.bool).triu(1) if causal else None
    return torch.func.functional_call(layer, weights, (x, patches, hidden), strict=True)


def token_losses(model, patches, text, parallel=False):
    """One caption, with no padding and no chunks. The start token is not predicted."""
    known, begin, mask = model.vocabulary.ids.tolist(), -2, -1
    wanted = [known.index(token) for token in SPEC.text_form()([text]).ids.tolist()[1:]]
    given = [mask] * (SPEC.context_length - 1) if parallel else [begin, *wanted[:-1]]
    x = model.embedding.weight[given] + model.positions[: len(given)]
    for block in model.blocks:
        x = torchs_block(block, x, patches, causal=not parallel)
    odds = (model.norm(x) @ model.weight.T).exp()[: len(wanted)]
    return -(odds[range(len(wanted)), wanted] / odds.sum(1)).log()


@settings(max_examples=20)
@given(CAPTIONS, st.lists(st.booleans(), min_size=4, max_size=4), st.integers(7, 60))
def test_loss_and_gradients_are_the_dense_formula(texts, parallel, chunk):
    model, captions, parallel = decoder(), SPEC.text_form()(texts), parallel[: len(texts)]
    patches = torch.randn(len(texts), 3, 8, dtype=torch.float64, requires_grad=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(bag_softmax._CHUNK_LOGITS, "cpu", chunk)
        loss, count = model(patches, captions, torch.tensor(parallel))
    expected = torch.cat(
        [token_losses(model, *each) for each in zip(patches, texts, parallel, strict=True)]
    )
    assert count == model.predicted_tokens(captions) == len(expected)
    torch.testing.assert_close(loss, expected.sum())
    inputs = [patches, *model.parameters()]
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs) for x in (loss, expected.sum())))


@pytest.mark.parametrize("chunk", [1, 400, 1600, 10**6])
@torch.no_grad()
def test_a_score_is_the_sum_of_the_tokens_log_probabilities(chunk, monkeypatch):
    monkeypatch.setattr(captioner, "_CHUNK_LOGITS", chunk)
    model, texts = decoder(), ["a dog runs", "", "cat", "dog a runs"]
    patches = torch.randn(3, 5, 8, dtype=torch.float64)
    expected = [[-token_losses(model, image, text).sum() for text in texts] for image in patches]
    found = model.log_likelihoods(patches, SPEC.text_form()(texts))
    torch.testing.assert_close(found, torch.tensor(expected))


@torch.no_grad()
def test_a_word_that_training_never_saw_gains_a_text_nothing():
    model, patches = decoder(), torch.randn(6, 5, 8, dtype=torch.float64)
    # With no token to read, the end is as likely after one word as after another.
    model.embedding.weight.zero_()
    scores = model.log_likelihoods(patches, SPEC.text_form()([*WORDS, "zebra"]))
    assert (scores[:, -1] <= scores[:, :-1].amin(1) + 1e-12).all()
    assert model.predicted_tokens(SPEC.text_form()(["a zebra"])) == 2
