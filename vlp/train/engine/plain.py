"""The engine's interface, and its implementation for one process."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from vlp.models.image.locking import is_in_block
from vlp.models.io.weights import named_tensors
from vlp.objectives.base import Objective
from vlp.train.optim.optimizers import STATE_NAMES, Rates, apply_rates, lars_updates
from vlp.train.recipe import Recipe

T = TypeVar("T")
Tensors = dict[str, Tensor]


class Engine:
    """The plain PyTorch engine, and the interface of every engine.

    Weights, gradients and optimiser state are fp32. They go in and out whole, and by name.
    """

    name = "torch"
    splits_gradients = False
    """Whether each rank holds only a piece of the reduced gradient."""

    def __init__(
        self,
        module: Objective,
        recipe: Recipe,
        device: torch.device,
        gradient_order: Sequence[str] = (),
    ) -> None:
        """`gradient_order` names parameters in the order in which a backward pass reaches them."""
        self.module, self.device = module, device
        self.parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
        rated = [(p, module.rate(name, p)) for name, p in self.parameters.items()]
        hidden = {p for name, p in self.parameters.items() if p.ndim >= 2 and is_in_block(name)}
        self._by_muon = hidden if recipe.optimizer.name == "muon" else set()
        self.optimizer = recipe.optimizer.build(rated, self._by_muon)
        # The matrices are found now, because ZeRO-3 takes the parameters' shapes away.
        matrices = {parameter: rate.decays for parameter, rate in rated if parameter.ndim >= 2}
        self._by_lars = matrices if recipe.optimizer.name == "lars" else {}
        self.state_names = STATE_NAMES[recipe.optimizer.name]

    @classmethod
    def check(cls, recipe: Recipe) -> None:
        """Refuse what this engine cannot do, before any long work."""

    def close(self) -> None:
        """Leave the process as it was found."""

    def run(self, work: Callable[[], T]) -> T:
        """Call `work`, which may use the module."""
        return work()

    def backward(self, loss: Tensor, last: bool) -> None:
        """Add to the gradient. After the step's `last` call it is the mean over all ranks."""
        loss.backward()

    def gradients(self) -> list[Tensor]:
        """Return this rank's piece of each parameter's gradient."""
        return [self._gradient(parameter) for parameter in self.parameters.values()]

    def _gradient(self, parameter: nn.Parameter) -> Tensor:
        if parameter.grad is None:  # ZeRO cannot tell unused from zero, so no engine does.
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad

    def _weight(self, parameter: nn.Parameter) -> Tensor:
        """Return the piece of a weight that goes with `_gradient`."""
        return parameter.detach()

    def _set_gradient(self, parameter: nn.Parameter, piece: Tensor) -> None:
        self._gradient(parameter).copy_(piece)

    def scale_gradients(self, factors: list[float]) -> None:
        """Multiply each parameter's gradient by its factor."""
        torch._foreach_mul_(self.gradients(), factors)

    def step(self, rates: Rates) -> None:
        """Apply the optimiser's update at these rates, and clear the gradient."""
        if chosen := self._by_lars:
            updates = lars_updates(
                [self._weight(parameter) for parameter in chosen],
                [self._gradient(parameter) for parameter in chosen],
                [rates.weight_decay * decays for decays in chosen.values()],
                self.device if self.splits_gradients else None,
            )
            for parameter, update in zip(chosen, updates, strict=True):
                self._set_gradient(parameter, update)
        apply_rates(self.optimizer, rates)
        self._step()

    def _step(self) -> None:
        self.optimizer.step()
        self.module.zero_grad()

    def skip(self) -> None:
        """Drop the gradient, and change nothing else."""
        self.module.zero_grad()

    @contextmanager
    def edit(
        self, changed: Sequence[nn.Parameter], read: Sequence[nn.Parameter] = ()
    ) -> Iterator[None]:
        """Inside this context, the given parameters are whole, and `changed` may be written."""
        with torch.no_grad():
            yield

    def weights(self, every_rank: bool = False) -> Tensors:
        """Copy parameters and buffers to the host, for rank 0 or for all. Every rank calls it."""
        return {name: copied(tensor) for name, tensor in named_tensors(self.module).items()}

    def optimizer_state(self) -> Tensors:
        """Copy the optimiser's state to the host of rank 0. Every rank calls it."""
        return {
            f"{name}/{key}": copied(self.optimizer.state[parameter][key])
            for name, parameter in self.parameters.items()
            for key in self._state_of(parameter)
        }

    def restore_optimizer(self, state: Tensors | None, updates: int) -> None:
        """Set the state after `updates` applied steps. Without one, it starts at zero."""
        self._start_state(list(self.parameters.values()), updates)
        for name, parameter in self.parameters.items():
            for key in self._state_of(parameter) if state else ():
                assert state is not None
                self._set_state(parameter, key, state[f"{name}/{key}"])

    def _state_of(self, tensor: Tensor) -> tuple[str, ...]:
        return self.state_names[:1] if tensor in self._by_muon else self.state_names

    def _start_state(self, tensors: Sequence[Tensor], updates: int) -> None:
        for tensor in tensors:
            state = {key: torch.zeros_like(tensor) for key in self._state_of(tensor)}
            if isinstance(self.optimizer, torch.optim.AdamW):
                state["step"] = torch.tensor(float(updates), device=tensor.device)
            self.optimizer.state[tensor] = state

    def _set_state(self, parameter: nn.Parameter, key: str, value: Tensor) -> None:
        self.optimizer.state[parameter][key].copy_(value)


def copied(tensor: Tensor) -> Tensor:
    """Return a contiguous copy of a tensor in host memory."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
