import torch
import torch.nn.functional as F
from open_clip.loss import ClipLoss

from vlp.losses.contrastive import clip_loss


def test_the_ranks_parts_add_up_to_open_clips_loss_and_gradient():
    torch.manual_seed(0)
    images, texts = F.normalize(torch.randn(2, 7, 5, dtype=torch.float64), dim=2)
    inputs = [t.requires_grad_() for t in (images, texts, torch.tensor(14.0, dtype=torch.float64))]
    expected = ClipLoss()(*inputs)
    for parts in ([slice(None)], [slice(0, 4), slice(4, 7)]):
        found = sum(clip_loss(*inputs, own) for own in parts) / 7
        torch.testing.assert_close(found, expected)
        gradients = [torch.autograd.grad(x, inputs, retain_graph=True) for x in (found, expected)]
        torch.testing.assert_close(*gradients)
