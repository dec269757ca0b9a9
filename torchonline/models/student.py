"""The network that learns."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from .._support import arguments
from .._support.reproducibility import one_torch_thread
from . import placement
from .activations import Activation
from .clusters import Clusters, mixture_of
from .ensemble import EnsembleTeachers
from .heads import HeadFunction, trainable_parameters
from .perceptron import (
    Perceptron,
    check_weight_shape,
    independent_rows,
    orthonormal_rows,
    out_of_range,
    standard_normal,
)
from .sets import Data
from .teacher import Teacher


def _is_trainable(readout: Any) -> bool:
    return isinstance(readout, nn.Parameter) and readout.requires_grad


def _column(numbers: list[float]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.float64, device="cpu")[:, None]


def _weights_of(teacher: Any) -> list[Tensor]:
    """The truth's rows or the clusters' means, and then any members' rows. Data has none."""
    if isinstance(teacher, Clusters):
        return [mixture_of(teacher, teacher.means.device).means]
    if isinstance(teacher, Data):
        return [torch.empty(0, teacher.in_features, device="cpu")]
    if isinstance(teacher, EnsembleTeachers):
        return [teacher.truth.weight, teacher.weight]
    if isinstance(teacher, Teacher):
        return [teacher.weight]
    raise TypeError(
        f"teacher must be a Teacher or EnsembleTeachers, or Clusters, or Data; got {teacher!r}."
    )


def expects_trained_readout(student: "Student") -> bool:
    """Whether its readout was given as a parameter, at construction or later."""
    return student._readout_was_parameter or _is_trainable(student.readout)


def readout_tensors(student: "Student") -> dict[str, Tensor]:
    """The module's tensors that make up its readout, by their names."""
    if student.readout is not None:
        return {"readout": student.readout}
    return {f"head.{name}": x for name, x in trainable_parameters(student.head).items()}


class Student(Perceptron):
    """A perceptron, with `weight` a `[units, in_features]` parameter drawn from N(0, 1/N).

    Args:
        activation: "sign" (the default), "linear", "erf" (erf(u/√2)), "relu" or a pure
            elementwise function.
        readout: None makes each unit an output. "sum", "mean" or a vector make a committee.
            It stays fixed unless the rule has a `readout_change`.
        head: in place of those two, a module or a pure function from the fields `[batch, units]`
            to the outputs `[batch, outputs]`. Its trainable parameters are then the readout.
        noise_var: variance of the Gaussian noise on the output. It is on the fields where the
            units, or the head, answer ±1 and there is no `readout` vector.
        spherical: rescale each row after every example to the length that it started with,
            which is 1 unless you change the weights.

    You may write into `weight`. Calling the student gives `respond(field(x))`, without noise.
    The buffer `examples_seen` counts its examples. The random numbers depend on that count, so a
    later trainer shows it new examples even with the same seed.
    """

    examples_seen: Tensor
    _readout_was_parameter = False

    @one_torch_thread()
    def __init__(
        self,
        in_features: int,
        units: int = 1,
        *,
        activation: Activation | None = None,
        readout: Any = None,
        head: HeadFunction | None = None,
        noise_var: float = 0.0,
        spherical: bool = False,
        generator: torch.Generator | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        weight = self._set_up(
            in_features, units, activation, readout, head, noise_var, generator, device, dtype
        )
        self.spherical = arguments.flag("spherical", spherical)
        rows = standard_normal(tuple(weight.shape), generator)
        rows /= rows.norm(dim=1, keepdim=True) if spherical else weight.shape[1] ** 0.5
        self.weight = nn.Parameter(weight.copy_(rows))
        self.register_buffer("examples_seen", weight.new_zeros((), dtype=torch.int64))
        self._generator = generator
        self._readout_was_parameter = _is_trainable(readout)

    @one_torch_thread()
    def initialize(
        self,
        teacher: Teacher | EnsembleTeachers | Clusters | Data,
        R_J: Any = 0.0,
        Q: Any = 1.0,
        *,
        R: Any = None,
    ) -> Self:
        """Give the units these overlaps with the true teacher and one another. Returns the student.

        Args:
            R_J: each unit's cosine to its own teacher unit: one number, or one for each unit.
            Q: the squared length, likewise; or the whole `[units, units]` matrix of overlaps.
            R: in place of `R_J`, the whole `[units, teacher units]` matrix of overlaps. For
                `Clusters` it has those with the means.

        The remaining part of each row points in a random direction, orthogonal to every teacher
        and ensemble member. Unless `Q` is a matrix, those parts are orthogonal to one another too.
        """
        cosines = placement.cosines_of_units(R_J, self.units)
        squares, matrix = placement.squares_of_units(Q, self.units)
        if R is not None and cosines.any():
            raise ValueError(f"R and R_J={R_J} both set the overlaps with the teacher; give one.")
        truth, *members = _weights_of(teacher)
        check_weight_shape("student", self.weight)
        if isinstance(teacher, Data) and (cosines.any() or R is not None):
            raise ValueError(
                "Data has no teacher to overlap with; leave R_J and R out, and give Q."
            )
        if not isinstance(teacher, Data):
            check_weight_shape("teacher", truth)
        if truth.shape[1] != self.in_features:
            raise ValueError(
                f"teacher has in_features={truth.shape[1]}, but the student has "
                f"{self.in_features}; give both the same."
            )
        if cosines.any() and isinstance(teacher, Clusters):
            raise ValueError(
                f"R_J={R_J} does not exist for Clusters; give R, the overlaps with the means."
            )
        if cosines.any() and len(truth) != self.units:
            raise ValueError(
                f"R_J={R_J} pairs each unit with a teacher unit, but the student has "
                f"units={self.units} and the teacher {len(truth)}; "
                "use R_J=0, or give the whole matrix R."
            )
        true_rows = truth.detach().cpu().double()
        teachers = torch.cat(
            [true_rows, *(x.detach().cpu().double().flatten(0, 1) for x in members)]
        )
        arguments.finite_tensor("teacher.weight", teachers)

        lengths = _column([square**0.5 for square in squares.tolist()])
        rows = torch.zeros_like(self.weight, device="cpu", dtype=torch.float64)
        if cosines.any():
            rows += _column(cosines.tolist()) * nn.functional.normalize(true_rows, dim=1)
        if not len(truth):  # data has no rows, and a zero row constrains nothing
            truth = true_rows = rows.new_zeros(1, self.in_features)
        if R is None and matrix is None:
            rests = _column([(1 - cosine**2) ** 0.5 for cosine in cosines.tolist()])
            if (rests * lengths).any():
                rows += rests * self._free_directions(self.units, teachers)
        else:
            R = lengths * rows @ true_rows.T if R is None else R
            overlaps = placement.overlap_matrix(R, self.units, len(truth))
            rows, factor = placement.rows_and_rest(truth, overlaps, squares, matrix)
            if count := factor.shape[1]:
                avoided = nn.functional.normalize(teachers, dim=1)
                rows += factor @ self._free_directions(count, avoided)
        if out_of_range(lengths * rows, self.weight.dtype).any():
            raise ValueError(
                f"Q={Q!r} gives weights that {self.weight.dtype} cannot hold; choose a Q nearer to "
                "1, or make the student with dtype=torch.float64."
            )
        with torch.inference_mode(self.weight.is_inference()), torch.no_grad():
            self.weight.copy_(lengths * rows)
        self._drawn_from = None  # its start is now the user's choice
        return self

    def _free_directions(self, count: int, teachers: Tensor) -> Tensor:
        if len(teachers) + count > self.in_features:
            teachers = independent_rows(teachers)
        if len(teachers) + count > self.in_features:
            raise ValueError(
                f"in_features={self.in_features} leaves no room for {count} directions "
                f"orthogonal to the teachers; it must be at least {len(teachers) + count}."
            )
        return orthonormal_rows(count, teachers, self._generator)
