"""Where the inputs come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from .._support.seeds import next_seed, seeded_globals


@dataclass(frozen=True, eq=False)
class InputLaw:
    kind: str  # "gaussian", "binary", "data" or "callable"
    size: int
    dtype: torch.dtype
    device: torch.device
    data: Tensor | None = None
    sampler: Callable[[int, torch.Generator], Any] | None = None

    @property
    def gaussian_fields(self) -> bool:
        """Whether the fields are Gaussian at large N, as the theory and eps_g assume."""
        return self.kind in ("gaussian", "binary")

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """`[count, N]` inputs."""
        like: dict[str, Any] = {"generator": generator, "device": self.device}
        if self.data is not None:
            return self.data[torch.randint(len(self.data), (count,), **like)]
        if self.sampler is not None:
            return self._call_sampler(self.sampler, count, generator)
        if self.kind == "binary":
            return torch.randint(2, (count, self.size), dtype=self.dtype, **like).mul_(2).sub_(1)
        return torch.randn(count, self.size, dtype=self.dtype, **like)

    def _call_sampler(self, sampler: Callable, count: int, generator: torch.Generator) -> Tensor:
        with seeded_globals(next_seed(generator)):  # in case it ignores the generator
            drawn = sampler(count, generator)
        shape = tuple(drawn.shape) if isinstance(drawn, Tensor | np.ndarray) else type(drawn)
        if shape != (count, self.size):
            raise ValueError(
                f"inputs({count}, generator) must return a tensor of shape [count, N] = "
                f"{(count, self.size)}, got {shape}."
            )
        inputs = _as_rows(drawn, self.dtype, self.device)
        arguments.finite_tensor(f"What inputs({count}, generator) returned", inputs)
        return inputs


def _as_rows(data: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(data, np.ndarray):
        data = torch.from_numpy(np.array(data, dtype=np.float64, order="C"))
    return data.detach().to(device, dtype).contiguous()


def describe_inputs(inputs: Any, size: int, dtype: torch.dtype, device: torch.device) -> InputLaw:
    if isinstance(inputs, Tensor | np.ndarray):
        if inputs.ndim != 2 or inputs.shape[1] != size:
            raise ValueError(
                f"inputs must have the shape [P, N], one row of in_features={size} numbers for "
                f"each example; got {tuple(inputs.shape)}."
            )
        if not len(inputs):
            raise ValueError(f"inputs is empty, with shape {tuple(inputs.shape)}; it needs a row.")
        data = _as_rows(inputs, dtype, device)
        arguments.finite_tensor("inputs", data)
        return InputLaw("data", size, dtype, device, data=data)
    if callable(inputs):
        law = InputLaw("callable", size, dtype, device, sampler=inputs)
        law.sample(size + 1 if size < 4 else 3, torch.Generator(device).manual_seed(0))
        return law
    others = "a [P, N] tensor or array, or a function (count, generator) -> [count, N]"
    shown = inputs if isinstance(inputs, str) else type(inputs)
    kind = arguments.choice("inputs", shown, ["gaussian", "binary"], others)
    return InputLaw(kind, size, dtype, device)
