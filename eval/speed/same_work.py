"""Check that a row's two sides do the same work: equal weights and batches give equal losses."""

from collections.abc import Callable
from pathlib import Path

import open_clip
import torch
from bare import Stepper
from dense_superclass import DenseSuperClass, adamw
from open_clip_train.optim import OptimizerCfg, create_optimizer
from torch import Tensor
from workloads import BETAS, DECAY, EPS, LR, ON_GPU, Towers

from vlp.models.network import Network

TOLERANCE, STEPS = 1e-4, 3
Peer = tuple[Callable[[Tensor, Tensor], Tensor], torch.optim.Optimizer]


def _dense(network: Network, towers: Towers) -> Peer:
    assert network.head is not None
    model = DenseSuperClass(towers.open_clip()["vision_cfg"])
    model.visual.load_state_dict(network.image.tower.net.state_dict())
    model.norm.load_state_dict(network.head.norm.state_dict())
    model.head.load_state_dict({"weight": network.head.weight, "bias": network.head.bias})
    return model, adamw(model, DECAY, lr=LR, betas=BETAS, eps=EPS)


def _open_clip(network: Network, towers: Towers) -> Peer:
    assert network.joint is not None
    model, joint = open_clip.CLIP(**towers.open_clip()), network.joint.state_dict()
    weights = {f"visual.{k}": v for k, v in network.image.tower.net.state_dict().items()}
    weights |= {k.removeprefix("text."): v for k, v in joint.items() if k.startswith("text.")}
    weights["visual.proj"] = joint["projection.weight"].T
    model.load_state_dict(weights | {"logit_scale": joint["temperature.log_scale"][0]})
    if not any(parameter.requires_grad for parameter in network.image.parameters()):
        model.lock_image_tower(unlocked_groups=1)
    config = OptimizerCfg(lr=LR, weight_decay=DECAY, beta1=BETAS[0], beta2=BETAS[1], eps=EPS)
    return lambda *batch: open_clip.ClipLoss()(*model(*batch)), create_optimizer(model, config)


def losses(objective: str, towers: Towers, shards: Path) -> tuple[list[float], list[float]]:
    """Ours and the peer's, over a few steps in fp32 on a CPU, at the peak learning rate."""
    recipe = towers.recipe(objective, shards)
    # DeepSpeed keeps to the first device that it meets, and later rows want the GPU.
    recipe["engine"] = {"device": "cpu", "name": "torch" if ON_GPU else "auto"}
    recipe["optimizer"] |= {"warmup": 0, "drops": []}
    if objective == "lit":
        recipe["objective"]["fresh_crops"] = True  # so that the batch holds pixels for the peer
    stepper = Stepper(recipe)
    network = stepper.job.objective.network
    loss_of, optimizer = (_dense if objective == "superclass" else _open_clip)(network, towers)
    ours, theirs, tokenize = [], [], open_clip.SimpleTokenizer()
    for number in range(STEPS):
        batch = stepper.batch(number)  # The peer takes it whole, which accumulation must equal.
        tokens = tokenize(stepper.job.stream.captions(batch))
        optimizer.zero_grad()
        (loss := loss_of(network.image.normalised(batch.views[0]), tokens)).backward()
        optimizer.step()
        theirs.append(loss.item())
        ours.append(stepper.step(*stepper.micro_batches(number)))
    return ours, theirs


def largest_gap(objective: str, towers: Towers, shards: Path) -> float:
    """Raises where it is above the tolerance, since the row would then mean nothing."""
    ours, theirs = losses(objective, towers, shards)
    gap = max(abs(own - other) for own, other in zip(ours, theirs, strict=True))
    if not gap <= TOLERANCE:
        raise RuntimeError(f"{objective}'s losses are {ours}, and its peer's {theirs}.")
    return gap
