"""The input model: one class for each kind of input."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._support.reproducibility import next_seed, seeded_globals
from .clusters import Mixture
from .covariance import Spectrum
from .sets import as_numbers, rounded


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
    set_size: int = 0  # how many examples are used again and again; 0 if every one is fresh
    order: str = "random"  # in which those are shown
    advice: str | None = None  # a warning of a likely slip

    kind: ClassVar[str]  # its name in a result's settings, by which the engines know it too
    is_gaussian: ClassVar[bool] = False  # whether x itself is, at least within each cluster
    is_binary: ClassVar[bool] = False  # whether each component of x is ±1, by a fair coin
    # Whether each replica has a finite set of its own, made from the seed. An example of it has the
    # same label, noise included, each time it is shown.
    has_generated_set: ClassVar[bool] = False
    has_given_rows: ClassVar[bool] = False  # whether the inputs are the rows of `data`
    # Why the fields need not be Gaussian at large N, as the theory and eps_g assume; or None.
    why_not_gaussian: ClassVar[str | None] = "these inputs need not give Gaussian fields"
    why_no_theory: ClassVar[str | None] = None  # the ODE may fail even with Gaussian fields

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

    @property
    def labels(self) -> Tensor | None:
        """The float64 labels that come with the inputs, `[count, outputs]`, if any do."""
        return None if self.mixture is None else self.mixture.labels

    @property
    def held_out_count(self) -> int:
        """How many examples its test set has."""
        return 0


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
    is_binary = True
    why_not_gaussian = None  # `dynamics/binary.py` checks that for the weights at hand

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        like: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
        return torch.randint(2, (count, self.size), generator=generator, **like).mul_(2).sub_(1)


class ReusedInputs(WhiteInputs):
    """A `TrainingSet`. `sample` gives fresh inputs, on which `eps_g` and `eps_test` are defined."""

    kind = "training set"
    has_generated_set = True
    why_no_theory = "examples that are used again depend on the student, which the ODE leaves out"


@dataclass(frozen=True, eq=False)
class DataInputs(InputModel):
    """The rows of `Data`. They are in float32 wherever that holds them, to save memory."""

    data_labels: Tensor | None = None  # float64 [P, outputs]
    test_data: Tensor | None = None
    test_labels: Tensor | None = None

    kind = "data"
    has_given_rows = True
    why_not_gaussian = "inputs from a data set need not give Gaussian fields"

    def sample(self, count: int, generator: torch.Generator) -> Tensor:
        assert self.data is not None
        rows = torch.randint(self.set_size, (count,), generator=generator, device=self.device)
        return self.data[rows].to(self.dtype)

    @property
    def labels(self) -> Tensor | None:
        return self.data_labels

    @property
    def held_out_count(self) -> int:
        return 0 if self.test_data is None else len(self.test_data)

    @cached_property
    def largest_normal_Q(self) -> float:
        """A weight may grow with the rows, as in Hebbian learning, or as labels over rows."""
        assert self.data is not None
        square = float(torch.linalg.vector_norm(self.data, dim=1).double().square().mean())
        label = 1.0 if self.labels is None else float(self.labels.square().max())
        return max(1.0, label) * max(1.0, square, 1 / (square or 1))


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
        rows = rounded(name, as_numbers(name, drawn), self.dtype, self.device)
        return rows.to(self.dtype, copy=True)  # its next call may refill the same memory


def _is_table(value: Any) -> bool:
    """Whether it is a tensor, or converts to an array as the tables of pandas and xarray do."""
    return hasattr(value, "shape") and hasattr(value, "__array__")
