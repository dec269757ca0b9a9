"""`check_rule`, which tells whether a rule is pure, compiles, and meets its theory."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._support import arguments
from .._support.reproducibility import plain_torch
from .._support.torch_internals import with_own_tensors
from ..dynamics.building import build_model
from ..dynamics.config import Config
from ..dynamics.description import Teachers
from ..dynamics.divergence import DivergenceWarning
from ..engines.selection import CannotRun
from ..models import Student
from ..results.result import Result
from ..rules.base import AnyRule
from ..rules.signals import RuleError
from .trainer import Trainer

_MOST_STANDARD_ERRORS = 4.0
_POINTS = 5


@dataclass(frozen=True, repr=False)
class RuleReport:
    """What `check_rule` found. A report is true if `ok`, so a test can assert it.

    Attributes:
        pure: whether the rule keeps the contract: no side effects, the right shape, no NaN.
        compiles: whether it runs on the compiled back end.
        standard_errors: the largest gap between the replica mean and the theory, over eps_g, Q, R
            and a trained readout, at a few times; None without a theory, inf if the run diverged.
        purity_note: why the rule is not pure, or None.
        compile_note: why it does not compile, or None.
        theory_note: why it has no theory or does not meet it, or None.
    """

    rule: str
    pure: bool
    compiles: bool = False
    standard_errors: float | None = None
    purity_note: str | None = None
    compile_note: str | None = None
    theory_note: str | None = None

    @property
    def ok(self) -> bool:
        """Whether the rule is pure, and within 4 standard errors of its theory if it has one."""
        return self.pure and (self.standard_errors or 0) <= _MOST_STANDARD_ERRORS

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        lines = [f"{self.rule}: {'ok' if self.ok else 'NOT ok'}"]
        lines.append(f"  pure      {'yes' if self.pure else f'no. {self.purity_note}'}")
        if self.pure:
            lines.append(f"  compiles  {'yes' if self.compiles else f'no: {self.compile_note}'}")
            gap = self.standard_errors
            measured = "" if gap is None else f"{gap:.1f} standard errors from the simulation. "
            lines.append(f"  theory    {measured}{self.theory_note or ''}".rstrip())
        return "\n".join(lines)


def check_rule(
    rule: AnyRule,
    student: Student,
    teacher: Teachers,
    *,
    inputs: Any = "gaussian",
    t_max: float = 2.0,
    replicas: int = 64,
    seed: int = 0,
) -> RuleReport:
    """Check a rule's purity, compile it, and compare a short simulation with its theory.

    The modules are left as they are. The theory is that of large N, so use a student with
    `in_features` in the hundreds or more. A standard error counts as at least (1 + |value|)/2N,
    the size of the terms that the theory leaves out.
    """
    t_max, replicas = arguments.positive("t_max", t_max), arguments.integer("replicas", replicas, 2)
    name = type(rule).__name__
    if not isinstance(student, Student):
        raise TypeError(f"student must be a Student, got {type(student).__name__}.")

    def simulate(backend: str) -> Result:
        options = {"replicas": replicas, "seed": seed, "backend": backend, "progress": False}
        own = with_own_tensors(teacher) if getattr(teacher, "drift", 0) else teacher
        trainer = Trainer(with_own_tensors(student), own, rule, inputs=inputs, **options)  # type: ignore[arg-type]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DivergenceWarning)  # the report says it
            return trainer.fit(t_max, times=np.linspace(0, t_max, _POINTS + 1)[1:])

    try:
        with plain_torch():  # on the student itself, since the rule may read that and not its copy
            build_model(Config(student, teacher, rule, inputs))
        try:
            result, report = simulate("compiled"), RuleReport(name, pure=True, compiles=True)
        except CannotRun as refusal:
            result, report = (
                simulate("torch"),
                RuleReport(name, pure=True, compile_note=refusal.reason),
            )
    except RuleError as error:
        return RuleReport(name, pure=False, purity_note=str(error))
    gap, note = _gap_to_theory(result)
    return replace(report, standard_errors=gap, theory_note=note)


def _gap_to_theory(result: Result) -> tuple[float | None, str | None]:
    if result.simulation.Q.isnull().any():
        return np.inf, "The simulation diverged; try a lower learning rate."
    if result.theory is None:
        return None, result.theory_note
    gaps = []
    # A theory that ends early says so. One that is NaN without a note has diverged.
    has_theory = result.theory.Q.notnull().values | (result.theory_note is None)
    if not has_theory.any():
        return None, result.theory_note
    for name in {"eps_g", "Q", "R", "readout"} & set(result.theory):
        measured, predicted = result.simulation[name].values, result.theory[name].values
        measured, predicted = measured[:, has_theory], predicted[has_theory]
        error = measured.std(0, ddof=1) / len(measured) ** 0.5
        # Where there is next to no scatter, the theory's error and the O(1/N) terms count.
        finite_size = (1 + np.abs(predicted)) / (2 * result.settings[0]["in_features"])
        floor = result.theory.attrs["error_estimate"] + finite_size
        gaps.append(np.max(np.abs(measured.mean(0) - predicted) / np.hypot(error, floor)))
    gap = float(np.nan_to_num(gaps, nan=np.inf, posinf=np.inf).max())
    if gap <= _MOST_STANDARD_ERRORS:
        return gap, None if has_theory.all() else result.theory_note
    return gap, "A gap that shrinks as in_features grows is a finite-size effect, not a fault."
