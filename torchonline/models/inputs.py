"""The input model: one class for each kind of input, and the check of what users pass for it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from .._support import arguments
from .._support.reproducibility import next_seed, seeded_globals
from .clusters import Clusters, Mixture, mixture_of
from .covariance import GaussianInputs, Spectrum, spectrum_of


@dataclass(frozen=True, eq=False)
class InputModel(ABC):
    """How the inputs are drawn. Each kind is a subclass.

    A kind needs only its name and `sample`. It is then simulated on real weights, and has neither
    `eps_g` nor a theory until it says that its fields are Gaussian.
    """

    size: int  # N
    dtype: torch.dtype
    device: torch.device
    # Data that only some kinds have. Kernels and averages are written around them.
    spectrum: Spectrum | None = None
    mixture: Mixture | None = None
    data: Tensor | None = None
    sampler: Callable[[int, torch.Generator], Any] | None = None

    kind: ClassVar[str]  # its name in a result's settings, by which the engines know it too
    is_gaussian: ClassVar[bool] = False  # whether x itself is, at least within each cluster
    # Why the fields need not be Gaussian at large N, as the theory and eps_g assume; or None.
    why_not_gaussian: ClassVar[str | None] = "these inputs need not give Gaussian fields"

    @abstractmethod
    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        """`[count, N]` inputs."""

    def seen(self, rows: Tensor) -> Tensor:
        """Float64 `rows` in a basis in which their products are the fields' covariances."""
        return rows

    @property
    def largest_normal_Q(self) -> float:
        """A squared length that these inputs may give a student that is not diverging."""
        return 1.0


class WhiteInputs(InputModel):
    kind = "gaussian"
    is_gaussian, why_not_gaussian = True, None

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return torch.randn(
            count, self.size, generator=generator, dtype=self.dtype, device=self.device
        )


class CorrelatedInputs(WhiteInputs):
    kind = "covariance"
    spectrum: Spectrum

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        normals = super().sample(count, generator)
        return self.spectrum.from_axes(normals * self.spectrum.deviations)

    def seen(self, rows: Tensor) -> Tensor:
        return self.spectrum.to_axes(rows) * self.spectrum.deviations

    @property
    def largest_normal_Q(self) -> float:
        """The largest variance counts twice: once in the update, and once in the field."""
        return max(1.0, float(self.spectrum.variances.max()) ** 2)


class ClusteredInputs(InputModel):
    kind = "clusters"
    is_gaussian, why_not_gaussian = True, None
    mixture: Mixture

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        return self.mixture.around(self.mixture.draw((count,), generator), generator)

    @property
    def largest_normal_Q(self) -> float:
        mixture = self.mixture
        return max(1.0, float(mixture.variances.max()), float(mixture.labels.square().max()))


class BinaryInputs(InputModel):
    kind = "binary"
    why_not_gaussian = None  # `dynamics/binary.py` checks that for the weights at hand

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        like: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        return torch.randint(2, (count, self.size), generator=generator, **like).mul_(2).sub_(1)


class DataInputs(InputModel):
    """The rows of a data set, sampled with replacement."""

    kind = "data"
    why_not_gaussian = "inputs from a data set need not give Gaussian fields"
    data: Tensor

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        rows = torch.randint(len(self.data), (count,), generator=generator, device=self.device)
        return self.data[rows]


class SampledInputs(InputModel):
    """Inputs from a function of the user's."""

    kind = "callable"
    why_not_gaussian = "inputs from a callable need not give Gaussian fields"
    sampler: Callable[[int, torch.Generator], Any]

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        with seeded_globals(next_seed(generator)):  # in case it ignores the generator
            drawn = self.sampler(count, generator)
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
) -> ClusteredInputs:
    if not (isinstance(inputs, str) and inputs == "gaussian"):
        shown = repr(inputs) if isinstance(inputs, str) else f"a {type(inputs).__name__}"
        raise ValueError(
            f"Clusters make their own inputs, so inputs= cannot be given with them; got {shown}."
        )
    mixture = mixture_of(clusters, device)
    return ClusteredInputs(mixture.means.shape[1], dtype, device, mixture=mixture)


def describe_inputs(inputs: Any, size: int, dtype: torch.dtype, device: torch.device) -> InputModel:
    if isinstance(inputs, Clusters):
        raise TypeError("Clusters have their own labels; pass them as teacher, not as inputs.")
    if isinstance(inputs, GaussianInputs):
        spectrum = spectrum_of(inputs, size, device)
        if spectrum is None:
            return WhiteInputs(size, dtype, device)
        return CorrelatedInputs(size, dtype, device, spectrum=spectrum)
    if _is_table(inputs):
        if len(inputs.shape) != 2 or inputs.shape[1] != size:
            raise ValueError(
                f"inputs must have the shape [P, N], one row of in_features={size} numbers for "
                f"each example; got {tuple(inputs.shape)}."
            )
        if not len(inputs):
            raise ValueError(f"inputs is empty, with shape {tuple(inputs.shape)}; it needs a row.")
        return DataInputs(size, dtype, device, data=_as_rows("inputs", inputs, dtype, device))
    if callable(inputs):
        sampled = SampledInputs(size, dtype, device, sampler=inputs)
        sampled.sample(size + 1 if size < 4 else 3, torch.Generator(device).manual_seed(0))
        return sampled
    others = (
        "GaussianInputs(covariance), a [P, N] tensor, array or table, or a function "
        "(count, generator) -> [count, N]"
    )
    shown = inputs if isinstance(inputs, str) else type(inputs)
    kind = arguments.choice("inputs", shown, ["gaussian", "binary"], others)
    return (BinaryInputs if kind == "binary" else WhiteInputs)(size, dtype, device)
