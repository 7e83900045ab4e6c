"""The memory of CLIP's loss, forward and backward, in fp32, on a GPU if any."""

import torch
import torch.nn.functional as F
from measure import Row, Settings, in_new_process, megabytes, reset_peak
from torch import Tensor

from vlp.losses.contrastive import clip_loss

BATCH, WIDTH = 16_384, 512


def problem(batch: int) -> list[Tensor]:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    images, texts = (F.normalize(torch.randn(batch, WIDTH, device=device), dim=1) for _ in range(2))
    return [t.requires_grad_() for t in (images, texts, torch.tensor([1 / 0.07], device=device))]


def step(inputs: list[Tensor]) -> None:
    images, texts, scale = inputs
    (clip_loss(images, texts, scale) / len(images)).backward()


def _extra_megabytes() -> float:
    """The peak beyond the inputs. Their gradients are part of it."""
    step(problem(8))  # the libraries' own buffers are not the loss's
    inputs = problem(BATCH)
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated() / 1e6
        step(inputs)
        return torch.cuda.max_memory_allocated() / 1e6 - before
    before = reset_peak()
    step(inputs)
    return megabytes("VmHWM") - before


def memory(_: Settings) -> list[Row]:
    dense = BATCH * BATCH * 4 / 1e6
    return [Row("clip_memory", "one logit matrix", "MB", in_new_process(_extra_megabytes), dense)]


ROWS = {"clip_memory": memory}
