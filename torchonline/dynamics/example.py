"""One example: its fields, the signals that a rule reads of them, and the rule's answer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._support import arguments
from ..models.activations import activate
from ..models.heads import Backward, UnitHead
from ..rules import Rule, Signals, StatefulRule, WeightRule
from ..rules.base import AnyRule
from ..rules.signals import RuleError
from .network import Network
from .task import Task

GIVE_A_READOUT = (
    "Make it with readout='sum', 'mean' or one number for each unit, or with a head that is an "
    "nn.Module with trainable parameters."
)
GIVE_A_STATE = "Give a Rule an initial_state(self, units) that returns them as a 1-D tensor."
SHAPE_OF = {"readout_change": "s.readout", "state_change": "s.state", "mixing": "s.Q_matrix"}


class MissingOverlaps(RuleError):
    """A rule reads s.Q_matrix, and the example was made without it."""


@dataclass(frozen=True)
class Example:
    """A batch of examples, each tensor `[batch, width]`. What the rule never reads may be None.

    For the lesson of an `EpisodeRule`, each tensor is `[batch, length, width]`.
    """

    field: Tensor  # of the moving rows
    fixed_field: Tensor  # of the fixed rows that the example shows, or the labels that it brings
    scalars: Tensor  # θ: a readout, and then the rule's slow variables
    t: Tensor | None = None
    Q: Tensor | None = None  # each moving row's squared length
    R: Tensor | None = None  # the overlaps that make s.R
    normals: Tensor | None = None
    uniforms: Tensor | None = None
    label: Tensor | None = None  # a custom teacher's answer, before noise
    weight: Tensor | None = None  # [batch, units, N], for a WeightRule
    x: Tensor | None = None  # for a WeightRule
    fixed_scalars: Tensor | None = None  # the readout of a teacher that is itself a learner
    counts: Tensor | None = None  # the examples before it: in the student's life, and since t = 0
    Q_matrix: Tensor | None = None  # flattened, for each learner that reads it


class Update(NamedTuple):
    """What one example changes. `model.py` has the equation that these go into."""

    change: Tensor  # f, or a WeightRule's change of the weights
    shrinkage: Tensor | float  # λ
    memory: Any  # the rule's next state
    scalar_change: Tensor | None  # g; None where θ stays
    # A model's are the entries of A, and then δ/N if rows drift. A lesson's are its rule's mixing.
    shares: Tensor | None = None


class Draw(NamedTuple):
    """A run of columns in `Example.normals` or `Example.uniforms`."""

    kind: str  # "normal" or "uniform"
    purpose: str  # the noise of the "target" or of the "output", or the "rule"'s own
    start: int
    width: int


class Dealer:
    """Hands out an example's random numbers in the order in which they are asked for."""

    def __init__(self, example: Example) -> None:
        self._example = example
        self.draws: list[Draw] = []
        self._named: dict[str, Draw] = {}

    def deal(self, kind: str, width: int, name: str | None = None, purpose: str = "rule") -> Tensor:
        width = arguments.integer("The width of s.randn or s.rand", width)
        if not isinstance(name, str | None):
            raise RuleError(f"The name of a draw must be text, got {name!r}.")
        if name is None or (draw := self._named.get(name)) is None:
            start = sum(draw.width for draw in self.draws if draw.kind == kind)
            self.draws.append(draw := Draw(kind, purpose, start, width))
            self._named |= {} if name is None else {name: draw}
        elif (draw.kind, draw.width) != (kind, width):
            raise RuleError(
                f"The rule draws {name!r} first as {draw.width} {draw.kind} numbers, and then as "
                f"{width} {kind} ones. Draws with one name are the same numbers, so give them one "
                "width and one method, or two names."
            )
        return self._columns(draw)

    def _columns(self, draw: Draw) -> Tensor:
        pool = self._example.normals if draw.kind == "normal" else self._example.uniforms
        if pool is None or pool.shape[-1] < draw.start + draw.width:
            raise RuleError("The rule must draw the same number of random values on every call.")
        return pool[..., draw.start : draw.start + draw.width].clone()  # the rule may write to it


def build_signals(student: Network, task: Task, example: Example, dealer: Dealer) -> Signals:
    """The `s` that a rule reads. Each signal is computed when it is first read."""
    student, teacher = student.with_scalars(example.scalars), task.teacher
    if task.has_tutor and example.fixed_scalars is not None:
        teacher = teacher.with_scalars(example.fixed_scalars)

    def noisy(network: Network, field: Tensor, purpose: str, label: Tensor | None = None) -> Tensor:
        deviation = network.noise_var**0.5
        if deviation and network.has_field_noise:
            field = field + deviation * dealer.deal("normal", network.units, None, purpose)
        answer = network.respond(field) if label is None else label
        if deviation and not network.has_field_noise:
            answer = answer + deviation * dealer.deal("normal", network.outputs, None, purpose)
        if network.flip_prob:
            flipped = dealer.deal("uniform", network.outputs, None, purpose) < network.flip_prob
            answer = torch.where(flipped, -answer, answer)
        return answer

    def target(_: Signals) -> Tensor:
        if task.has_given_labels:
            return example.fixed_field
        return noisy(teacher, example.fixed_field, "target", example.label)

    def teacher_field(_: Signals) -> Tensor:
        if task.has_given_labels:
            raise RuleError(f"The rule reads s.teacher_field, {_no_teacher(task)}")
        return example.fixed_field

    def overlap(_: Signals) -> Any:
        if task.inputs.labels is not None:
            raise RuleError(f"The rule reads s.R or s.R_J, {_no_teacher(task)}")
        if not task.pairs_with(student):
            raise RuleError(
                f"The rule reads s.R or s.R_J, but the student's {student.units} units "
                f"do not pair up with the teacher's {task.truth_units}. "
                "Give both the same units, or read s.Q and s.teacher_field."
            )
        return example.R

    def cosine(signals: Signals) -> Tensor:
        overlap = signals.R  # first, since it is what says that the units do not pair up
        lengths = signals.Q.sqrt() * task.truth_lengths.to(example.field)
        return torch.where(lengths > 0, overlap / lengths, 0.0).clamp(-1, 1)

    def readout(_: Signals) -> Tensor:
        if student.readout is None:
            raise RuleError(f"The rule reads s.readout, but the student has none. {GIVE_A_READOUT}")
        return student.readout

    def hidden(_: Signals) -> Tensor:
        if student.activation is None:
            raise RuleError(
                "The rule reads s.hidden, which a student with a head does not have. For the "
                "gradient by the head's parameters, read s.backward(error)[1]."
            )
        return activate(student.activation, example.field)

    def slope(signals: Signals) -> Tensor:
        if isinstance(student.head, UnitHead):
            return student.head.slope(example.field, student.readout)
        if student.outputs > 1:
            raise RuleError(
                f"The rule reads s.slope, but the student's head has {student.outputs} outputs, "
                "each with its own slope. For error · slope, read s.backward(error)[0]."
            )
        return signals.backward(torch.ones_like(example.field[..., :1]))[0]

    def backward(_: Signals) -> Backward:
        linearised = student.linearised(example.field)
        shape = (*example.field.shape[:-1], student.outputs)

        def checked(error: Tensor) -> tuple[Tensor, Tensor]:
            if not isinstance(error, Tensor) or error.shape != shape:
                found = list(error.shape) if isinstance(error, Tensor) else repr(error)
                raise RuleError(
                    f"s.backward takes a tensor with the shape of s.output, here {list(shape)}; "
                    f"got {found}."
                )
            return linearised(error)

        return checked

    def state(_: Signals) -> Tensor:
        if example.scalars.shape[-1] == student.readout_size:
            raise RuleError(f"The rule reads s.state, but has no slow variables. {GIVE_A_STATE}")
        return example.scalars[..., student.readout_size :]

    def overlaps_of_units(_: Signals) -> Tensor:
        if example.Q_matrix is None:
            raise MissingOverlaps("The rule must read the same signals on every call.")
        return example.Q_matrix.unflatten(-1, (student.units, student.units))

    sources: dict[str, Callable[[Signals], Any]] = {
        "field": lambda _: example.field,
        "hidden": hidden,
        "readout": readout,
        "output": lambda _: noisy(student, example.field, "output"),
        "target": target,
        "slope": slope,
        "backward": backward,
        "t": lambda _: example.t,
        "Q": lambda _: example.Q,
        "Q_matrix": overlaps_of_units,
        "state": state,
        "N": lambda _: task.size,
        "R": overlap,
        "R_J": cosine,
        "teacher_field": teacher_field,
    }
    return Signals(sources, dealer.deal, student.respond)


def _no_teacher(task: Task) -> str:
    source = "labelled Data has" if task.inputs.mixture is None else "Clusters have"
    return f"but {source} no teacher for that oracle. Read s.target, s.field and s.Q."


class Answer(NamedTuple):
    """What a rule's methods have returned. None stands for the plain number 0."""

    change: Tensor
    shrinkage: Tensor | float
    memory: Any
    readout_change: Tensor | None
    state_change: Tensor | None
    mixing: Tensor | None


def ask(rule: AnyRule, example: Example, signals: Signals, memory: Any) -> Answer:
    """The rule's answer to an example. This is the only place that calls a rule's methods."""
    shrinkage: Tensor | float = 0.0
    if isinstance(rule, WeightRule):
        assert example.weight is not None and example.x is not None
        change, memory = _pair("update", rule.update(example.weight, example.x, signals, memory))
    else:
        if isinstance(rule, StatefulRule):
            change, memory = _pair("step", rule.step(signals, memory))
        else:
            change = rule.modulation(signals)
        shrinkage = rule.shrinkage(signals)
    return Answer(
        change,
        shrinkage,
        memory,
        _optional("readout_change", rule.readout_change(signals)),
        _optional("state_change", rule.state_change(signals)) if isinstance(rule, Rule) else None,
        None if isinstance(rule, WeightRule) else _optional("mixing", rule.mixing(signals)),
    )


def as_update(answer: Answer, example: Example, readout_size: int) -> Update:
    """The answer in the form of `model.py`, in the fields' dtype.

    An episode keeps an f for each of its examples. Its other answers are added up.
    """
    f, shrinkage, memory, readout_change, state_change, mixing = answer
    field, g = example.field, None
    if readout_change is not None or state_change is not None:
        sizes = readout_size, example.scalars.shape[-1] - readout_size
        parts = [
            field.new_zeros(*field.shape[:-1], size) if part is None else part.to(field.dtype)
            for part, size in zip((readout_change, state_change), sizes, strict=True)
            if size
        ]
        g = parts[0] if len(parts) == 1 else torch.cat(parts, -1)
    if mixing is not None:
        mixing = mixing.to(field.dtype).expand(*field.shape, field.shape[-1]).flatten(-2)
    if field.ndim == 3:
        g, mixing = (None if part is None else part.sum(1) for part in (g, mixing))
        is_tensor = isinstance(shrinkage, Tensor)
        shrinkage = shrinkage.expand_as(field).sum(1) if is_tensor else shrinkage * field.shape[1]  # type: ignore[union-attr]
    f = f if f.dtype == field.dtype else f.to(field.dtype)  # even a needless `to` takes time
    return Update(f, shrinkage, memory, g, mixing)


def _optional(method: str, answer: Any) -> Tensor | None:
    if isinstance(answer, Tensor):
        return answer
    if not (isinstance(answer, int | float) and answer == 0):
        raise RuleError(
            f"The rule's {method} must return a tensor with the shape of {SHAPE_OF[method]}, or 0 "
            f"to change nothing; got {answer!r}."
        )
    return None


def _pair(method: str, answer: Any) -> tuple[Any, Any]:
    if not isinstance(answer, tuple) or len(answer) != 2:
        raise RuleError(
            f"The rule's {method} must return its answer and the next state as a pair, "
            f"got {type(answer).__name__}.{' Is a `return` missing?' * (answer is None)}"
        )
    return answer
