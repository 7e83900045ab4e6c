"""The engine on DeepSpeed, at ZeRO stages 0 to 3. No other module imports DeepSpeed."""

import logging
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from vlp import distributed
from vlp.errors import InputError, first_line
from vlp.models.io.weights import named_tensors
from vlp.objectives.base import Objective
from vlp.train.engine.bucket_order import BucketOrder
from vlp.train.engine.deepspeed_config import deepspeed_config, zero_stage
from vlp.train.engine.plain import Engine, Tensors, copied
from vlp.train.recipe import Recipe
from vlp.utils import host
from vlp.utils.quiet import is_error

T = TypeVar("T")


class _Caller(nn.Module):
    """DeepSpeed's hooks start and end with its module's `forward`, so all work goes through it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.inner = module

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def _import_deepspeed(device: torch.device) -> Any:
    os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed asks for it even without a launcher.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    if not os.environ.get("VLP_DEBUG"):
        logger = logging.getLogger("DeepSpeed")
        logger.addFilter(is_error)
        host.undo_later(logger.removeFilter, is_error)
    with host.environment(DS_ACCELERATOR=os.environ.get("DS_ACCELERATOR") or device.type):
        import deepspeed

        deepspeed.accelerator.get_accelerator()  # DeepSpeed keeps its first choice.
    if device.type == "cpu":
        # DeepSpeed would spend a minute compiling a C++ op, and fail without a compiler.
        # Reading its list as an attribute would start a probe of the compiler, too.
        names, name = vars(deepspeed.ops), "__compatible_ops__"
        if name in names:
            host.undo_later(names.update, {name: names[name]})
        else:
            host.undo_later(names.pop, name)
        names[name] = defaultdict(bool)
    return deepspeed


def is_set_up_for(device: torch.device) -> bool:
    """Whether DeepSpeed, which is already imported, has chosen this kind of device."""
    import deepspeed

    return deepspeed.accelerator.get_accelerator().device_name() == device.type


def _forget_groups_later(deepspeed: Any) -> None:
    """Make DeepSpeed drop its process group after the call, so that it holds no dead one."""
    groups, comm = deepspeed.utils.groups, deepspeed.comm.comm

    def close_group() -> None:
        group, groups._WORLD_GROUP = groups._WORLD_GROUP, None
        if group is not None and dist.is_initialized():
            dist.destroy_process_group(group)

    host.undo_later(setattr, comm, "cdb", comm.cdb)
    if groups._WORLD_GROUP is None:
        host.undo_later(close_group)


class DeepSpeedEngine(Engine):
    """The engine on which DeepSpeed reduces the gradients, and holds ZeRO's partitions."""

    name = "deepspeed"

    def __init__(
        self,
        module: Objective,
        recipe: Recipe,
        device: torch.device,
        gradient_order: Sequence[str] = (),
    ) -> None:
        super().__init__(module, recipe, device)
        self.stage = zero_stage(recipe, distributed.world())
        self.splits_gradients = self.stage > 0
        self._deepspeed = _import_deepspeed(device)
        self._linear = F.linear  # ZeRO-3 replaces it for the whole process.
        self._utils = self._deepspeed.utils
        distributed.join(device, recipe.engine.timeout)
        _forget_groups_later(self._deepspeed)
        settings = recipe.engine.model_copy(update={"zero_stage": self.stage})
        trained = sum(parameter.numel() for parameter in self.parameters.values())
        config = deepspeed_config(settings, overlap=distributed.world() > 1, parameters=trained)
        # DeepSpeed makes process groups of its own, which would wait half an hour for a rank.
        new_group = partial(dist.new_group, timeout=timedelta(seconds=recipe.engine.timeout))
        try:
            with host.replaced(dist, "new_group", new_group):
                self._engine, self._zero, _, _ = self._deepspeed.initialize(
                    model=_Caller(module), optimizer=self.optimizer, config=config
                )
        except (ValueError, AssertionError) as error:
            if recipe.engine.deepspeed is None:
                raise
            detail = " ".join(str(error).split()[:24]) or first_line(error)
            raise InputError(f"DeepSpeed refuses {recipe.engine.deepspeed}: {detail}") from error
        if self.stage == 0 and distributed.world() == 1:
            self._engine.enable_backward_allreduce = False  # It would copy every gradient twice.
        if self.stage in (1, 2):
            self._fix_bucket_order(gradient_order)
        self._no_piece = torch.zeros(1, device=device)

    def _fix_bucket_order(self, gradient_order: Sequence[str]) -> None:
        # Parameters that no trial pass reached go last, where they hold back no others.
        names = dict.fromkeys([*gradient_order, *reversed(self.parameters)])
        order = [self.parameters[name] for name in distributed.on_leader(lambda: list(names))]
        # BatchNorm's backward pass has collectives too, and ranks must agree on the order of all.
        synchronises = any(isinstance(m, _BatchNorm) and m.training for m in self.module.modules())
        BucketOrder(self._engine, order, overlaps=not synchronises)

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        deepspeed_config(recipe.engine)
        if recipe.optimizer.name == "muon" and recipe.engine.zero_stage not in (0, "auto"):
            raise InputError(
                "Muon needs each matrix whole, and ZeRO cuts them. Set engine.zero_stage=0, or "
                "optimizer.name=adamw."
            )

    def close(self) -> None:
        F.linear = self._linear
        self._engine.destroy()  # Its hooks would keep the weights and the optimiser's state alive.

    def run(self, work: Callable[[], T]) -> T:
        return self._engine(work)

    def backward(self, loss: Tensor, last: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(last)
        self._engine.backward(loss)
        if last and self.stage in (1, 2) and not self._zero.cpu_offload:
            # An objective written for stage 0 may have changed a weight outside `edit`.
            self._zero.refresh_fp32_params()

    def _gradient(self, parameter: Any) -> Tensor:
        if self.stage == 0:
            return super()._gradient(parameter)
        if self.stage == 3:
            return self._utils.safe_get_local_grad(parameter)
        # The public calls for stages 1 and 2 reduce each tensor over all ranks, one by one.
        mapping = parameter._hp_mapping
        if mapping is None:
            return self._no_piece
        piece = mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)
        address = mapping.lp_fragment_address
        whole = len(piece) == parameter.numel()
        return piece.narrow(0, address.start, address.numel) if whole else piece

    def _weight(self, parameter: Any) -> Tensor:
        if self.stage == 0:
            return super()._weight(parameter)
        if self.stage == 3:
            return self._utils.safe_get_local_fp32_param(parameter).detach()
        mapping = parameter._hp_mapping
        return self._no_piece if mapping is None else mapping.hp_fragment.detach()

    def _set_gradient(self, parameter: nn.Parameter, piece: Tensor) -> None:
        if self.stage == 3:
            self._utils.safe_set_local_grad(parameter, piece)
        else:
            super()._set_gradient(parameter, piece)

    def scale_gradients(self, factors: list[float]) -> None:
        if self.stage < 3:
            super().scale_gradients(factors)
            return
        for parameter, factor in zip(self.parameters.values(), factors, strict=True):
            if factor != 1:
                self._set_gradient(parameter, self._gradient(parameter) * factor)

    def _step(self) -> None:
        self._engine.step()

    def skip(self) -> None:
        # DeepSpeed clears its gradient buffers only on its way through a step.
        with host.replaced(self.optimizer, "step", lambda *_, **__: None):
            self._engine.step()

    @contextmanager
    def edit(
        self, changed: Sequence[nn.Parameter], read: Sequence[nn.Parameter] = ()
    ) -> Iterator[None]:
        with torch.no_grad(), self._gathered(read), self._gathered(changed, modifier_rank=0):
            yield
            edited = [(p, p.detach().clone()) for p in changed if self.stage and p.requires_grad]
        # ZeRO updates a copy of its own, and would overwrite the edit from it.
        for parameter, value in edited:
            if self.stage == 3:
                self._utils.safe_set_local_fp32_param(parameter, self._own_piece(value))
            else:
                self._utils.safe_set_full_fp32_param(parameter, value)

    def weights(self, every_rank: bool = False) -> Tensors:
        weights = {}
        for name, tensor in named_tensors(self.module).items():
            with self._gathered([tensor] if isinstance(tensor, nn.Parameter) else []):
                if every_rank or distributed.rank() == 0:
                    weights[name] = copied(tensor)
        return weights

    def optimizer_state(self) -> Tensors:
        if self.stage == 0:
            return super().optimizer_state() if distributed.rank() == 0 else {}
        state = {}
        for name, parameter in self.parameters.items():
            for key in self.state_names:
                whole = self._utils.safe_get_full_optimizer_state(parameter, key)
                if distributed.rank() == 0:
                    state[f"{name}/{key}"] = copied(whole)
        return state

    def _start_state(self, tensors: Sequence[Tensor], updates: int) -> None:
        if self.stage == 3:
            tensors = self._zero.fp32_partitioned_groups_flat
        elif self.stage:
            tensors = self._zero.single_partition_of_fp32_groups
        super()._start_state(tensors, updates)
        if self.stage in (1, 2):
            self._zero._lazy_init_hp_params_optimizer_state()

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        if self.stage == 3:
            self._utils.safe_set_local_optimizer_state(parameter, self._own_piece(value), key)
        elif self.stage:
            self._utils.safe_set_full_optimizer_state(parameter, value, key)
        else:
            super()._set_state(parameter, key, value)

    def _gathered(self, parameters: Sequence[Tensor], modifier_rank: int | None = None) -> Any:
        return self._deepspeed.zero.GatheredParameters(
            list(parameters), modifier_rank, enabled=self.stage == 3 and len(parameters) > 0
        )

    @staticmethod
    def _own_piece(whole: Tensor) -> Tensor:
        """ZeRO-3 pads each tensor to a multiple of the ranks, which its own setters forget."""
        flat = whole.flatten()
        return F.pad(flat, (0, -len(flat) % distributed.world())).view(distributed.world(), -1)[
            distributed.rank()
        ]
