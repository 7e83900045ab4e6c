"""A GPU that has shapes and devices, and no values. It cannot pin memory or go backward."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from vlp.data.stream import Stream
from vlp.objectives.base import Objective
from vlp.plan.tracing import make_fake
from vlp.train.step.layout_invariance import LayoutInvariantLayers
from vlp.train.step.trial import last_step

CUDA = torch.device("cuda", 0)


@contextmanager
def on_fake_cuda(objective, positions):
    """Moves the objective there for good, and yields its batch, under CUDA's autocast in bf16."""
    batch = Stream(objective.context.corpus, objective.inputs, 0).batch(positions)
    for part in objective.modules():
        if isinstance(part, Objective):
            part.context = replace(part.context, device=CUDA)
    objective.begin(last_step(objective))
    with (
        FakeTensorMode(allow_non_fake_inputs=True),
        patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor),
        # Autocast would turn itself off on a machine with no GPU.
        patch("torch.cuda.amp.common.amp_definitely_not_available", return_value=False),
        patch("torch.cuda.is_bf16_supported", return_value=True),
    ):
        make_fake(objective, CUDA)
        with (
            LayoutInvariantLayers(objective, 0).forward_pass(positions, final=True),
            objective.context.autocast(),
        ):
            assert torch.is_autocast_enabled("cuda")
            yield batch.to(CUDA)
