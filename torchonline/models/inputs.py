"""Where the inputs come from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from .._support.seeds import next_seed, seeded_globals
from .clusters import Clusters, Mixture, mixture_of
from .covariance import GaussianInputs, Spectrum, spectrum_of


@dataclass(frozen=True, eq=False)
class InputModel:
    kind: str  # "gaussian", "covariance", "clusters", "binary", "data" or "callable"
    size: int
    dtype: torch.dtype
    device: torch.device
    data: Tensor | None = None
    sampler: Callable[[int, torch.Generator], Any] | None = None
    spectrum: Spectrum | None = None
    mixture: Mixture | None = None

    @property
    def is_gaussian(self) -> bool:
        """Whether the inputs are Gaussian, at least within each cluster."""
        return self.kind in ("gaussian", "covariance", "clusters")

    @property
    def gaussian_fields(self) -> bool:
        """Whether the fields are so at large N, as the theory and eps_g assume."""
        return self.is_gaussian or self.kind == "binary"

    def seen(self, rows: Tensor) -> Tensor:
        """Float64 `rows` as the inputs see them: their products are the fields' covariances."""
        spectrum = self.spectrum
        return rows if spectrum is None else spectrum.to_axes(rows) * spectrum.deviations

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """`[count, N]` inputs."""
        like: dict[str, Any] = {"generator": generator, "device": self.device}
        if self.data is not None:
            return self.data[torch.randint(len(self.data), (count,), **like)]
        if self.sampler is not None:
            return self._call_sampler(self.sampler, count, generator)
        if self.mixture is not None:
            return self.mixture.around(self.mixture.draw((count,), generator), generator)
        if self.spectrum is not None:
            normals = torch.randn(count, self.size, dtype=self.dtype, **like)
            return self.spectrum.from_axes(normals * self.spectrum.deviations)
        if self.kind == "binary":
            return torch.randint(2, (count, self.size), dtype=self.dtype, **like).mul_(2).sub_(1)
        return torch.randn(count, self.size, dtype=self.dtype, **like)

    def _call_sampler(self, sampler: Callable, count: int, generator: torch.Generator) -> Tensor:
        with seeded_globals(next_seed(generator)):  # in case it ignores the generator
            drawn = sampler(count, generator)
        shape = tuple(drawn.shape) if _is_table(drawn) else type(drawn)
        if shape != (count, self.size):
            raise ValueError(
                f"inputs({count}, generator) must return a tensor of shape [count, N] = "
                f"{(count, self.size)}, got {shape}."
            )
        name = f"What inputs({count}, generator) returned"
        return _as_rows(name, drawn, self.dtype, self.device)


def _is_table(value: Any) -> bool:
    """Whether it is a tensor, or converts to an array as the tables of pandas and xarray do."""
    return hasattr(value, "shape") and hasattr(value, "__array__")


def _as_rows(name: str, table: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if not isinstance(table, Tensor):
        arguments.unmasked(name, table)
        table = np.asarray(table)
    if "complex" in str(table.dtype) or str(table.dtype).startswith(("datetime", "timedelta")):
        raise TypeError(f"{name} must hold real numbers, got the dtype {table.dtype}.")
    if not isinstance(table, Tensor):
        try:
            table = torch.from_numpy(np.array(table, dtype=np.float64, order="C"))
        except (TypeError, ValueError) as error:
            raise TypeError(f"{name} must hold numbers only, with none missing: {error}") from None
    rows = table.detach().to(device, dtype).contiguous()
    arguments.finite_tensor(name, rows)
    return rows


def describe_clusters(
    clusters: Clusters, inputs: Any, dtype: torch.dtype, device: torch.device
) -> InputModel:
    if not (isinstance(inputs, str) and inputs == "gaussian"):
        shown = repr(inputs) if isinstance(inputs, str) else f"a {type(inputs).__name__}"
        raise ValueError(
            f"Clusters make their own inputs, so inputs= cannot be given with them; got {shown}."
        )
    mixture = mixture_of(clusters, device)
    return InputModel("clusters", mixture.means.shape[1], dtype, device, mixture=mixture)


def describe_inputs(inputs: Any, size: int, dtype: torch.dtype, device: torch.device) -> InputModel:
    if isinstance(inputs, Clusters):
        raise TypeError("Clusters have their own labels; pass them as teacher, not as inputs.")
    if isinstance(inputs, GaussianInputs):
        spectrum = spectrum_of(inputs, size, device)
        kind = "gaussian" if spectrum is None else "covariance"
        return InputModel(kind, size, dtype, device, spectrum=spectrum)
    if _is_table(inputs):
        if len(inputs.shape) != 2 or inputs.shape[1] != size:
            raise ValueError(
                f"inputs must have the shape [P, N], one row of in_features={size} numbers for "
                f"each example; got {tuple(inputs.shape)}."
            )
        if not len(inputs):
            raise ValueError(f"inputs is empty, with shape {tuple(inputs.shape)}; it needs a row.")
        return InputModel(
            "data", size, dtype, device, data=_as_rows("inputs", inputs, dtype, device)
        )
    if callable(inputs):
        input_model = InputModel("callable", size, dtype, device, sampler=inputs)
        input_model.sample(size + 1 if size < 4 else 3, torch.Generator(device).manual_seed(0))
        return input_model
    others = (
        "GaussianInputs(covariance), a [P, N] tensor, array or table, or a function "
        "(count, generator) -> [count, N]"
    )
    shown = inputs if isinstance(inputs, str) else type(inputs)
    kind = arguments.choice("inputs", shown, ["gaussian", "binary"], others)
    return InputModel(kind, size, dtype, device)
