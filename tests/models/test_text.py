from itertools import combinations
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from open_clip import SimpleTokenizer
from open_clip.transformer import TextTransformer
from torch.utils.flop_counter import FlopCounterMode

from vlp.models.text.encoder import TextEncoder, TextSettings
from vlp.models.text.length_buckets import bucket_lengths
from vlp.text.tokens import TextForm

SETTINGS = TextSettings(width=32, heads=4, layers=3)
TEXTS = ["a dog runs on the grass", "", "!$ cat", "one two three", "long " * 100, "a red cube"]


def test_packed_captions_give_open_clips_padded_outputs_and_gradients():
    texts = [*TEXTS, *("word " * count for count in range(4, 12))]  # more lengths than buckets
    torch.manual_seed(0)
    ours = TextEncoder(SETTINGS, embed_dim=16).double()
    peer = TextTransformer(width=32, heads=4, layers=3, output_dim=16).double()
    peer.load_state_dict(ours.state_dict())
    found, expected = ours(TextForm("sequence")(texts)), peer(SimpleTokenizer()(texts))
    torch.testing.assert_close(found, expected)
    probe = torch.randn_like(found)
    for output in (found, expected):
        (output * probe).sum().backward()
    gradients = [{name: p.grad for name, p in each.named_parameters()} for each in (ours, peer)]
    torch.testing.assert_close(*gradients)


def test_captions_of_every_length_take_four_attention_calls_in_a_layer():
    captions = TextForm("sequence")(["word " * (number % 80) for number in range(256)])
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as f:
        TextEncoder(SETTINGS, embed_dim=16)(captions)
    assert f.call_count == 4 * SETTINGS.layers


@given(st.lists(st.integers(1, 12), min_size=1, max_size=30))
def test_no_other_buckets_leave_less_padding(lengths):
    def slots(limits):
        return sum(min(limit for limit in limits if limit >= each) for each in lengths)

    others = (c for count in range(4) for c in combinations(set(lengths), count))
    found = bucket_lengths(np.array(lengths))
    assert len(found) <= 4
    assert slots(found) == min(slots([*other, max(lengths)]) for other in others)


def test_a_long_caption_adds_no_linear_work_to_the_short_ones():
    encoder = TextEncoder(SETTINGS, embed_dim=16)

    def work(texts):
        with FlopCounterMode(display=False) as counter:
            encoder(TextForm("sequence")(texts))
        return counter.get_total_flops()

    assert work(TEXTS) == sum(work([text]) for text in TEXTS) > 0


def test_tokens_outside_a_cut_vocabulary_share_one_embedding():
    form = TextForm("sequence")
    known = form(["a dog"]).ids.unique()
    encoder = TextEncoder(SETTINGS, embed_dim=16, rows=len(known))
    encoder.vocabulary.choose(known)
    dog, cat, cow = encoder(form(["a dog", "a cat", "a cow"]))
    torch.testing.assert_close(cat, cow)
    assert not torch.allclose(dog, cat, atol=1e-3)
