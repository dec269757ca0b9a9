"""The state of one fit on disk, and the way back from there to a `Run`.

A trainer's k-th fit has the k-th file. A script that is run again makes the same calls, and each
call finds its own checkpoint. So a checkpoint needs nothing from the fits before it: replaying them
rebuilds its starting point.
"""

import io
import pickle
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._support.files import write_atomically
from .._support.messages import warn
from .._support.reproducibility import fingerprint, same_fingerprint
from .._support.torch_internals import tree_map_only
from .._support.version import __version__
from ..dynamics.model import Model
from ..dynamics.span import factorised
from ..dynamics.starting import Carry
from ..dynamics.variables import student_key
from ..engines.base import EngineState
from ..engines.selection import CannotRun
from ..results.datasets import History
from . import old_formats
from .config import FitTimes, TrainerConfig, with_stored_times
from .run import Run
from .signature import Signature

FORMAT_VERSION = 3
_FIRST_FILE = "checkpoint.pt"
_FIX = "Repeat the original settings, or start another run with resume=False or a new log_dir."
_WEIGHTS_HINT = " (torch.manual_seed makes them repeat)"


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A file's content: only tensors and plain values, so it loads with `weights_only=True`."""

    settings: dict[str, Any]
    fingerprints: dict[str, Tensor]
    rule_numbers: dict[str, Any] | None  # None in format 1
    planned_times: Tensor
    first_example: int
    first_weight: Tensor | None  # the students at the call; None where the replicas ran on
    written_back: Tensor | None  # the fingerprint of the students that the fit left, if it ended
    was_stopped: bool  # by a callback
    example: int
    t: float
    students: Tensor  # the rows, in the engine's form
    basis: list[Tensor] | None  # what that form's coordinates refer to; None in format 1
    scalars: Tensor
    rule_state: Any
    exponents: Tensor | None  # of the rows; None before format 3
    diverged_at: Tensor  # [replicas, learners]; NaN where it has not
    times: Tensor
    values: dict[str, Tensor]
    # The next two are a drifting teacher's `first_weight` and `written_back`.
    first_teacher: Tensor | None = None
    teacher_written_back: Tensor | None = None
    # Inside a block of examples: the example at the block's start, and a `EngineState`'s parts.
    block_start: list[Any] | None = None


class SavedFit(NamedTuple):
    """A checkpoint as it was found in a folder."""

    path: Path
    checkpoint: Checkpoint
    is_replay: bool  # whether a later fit has a checkpoint too, so that this fit cannot go on


class CheckpointMismatch(ValueError):
    """A checkpoint is sound, but belongs to another fit than the one that was asked for."""


def checkpoint_path(folder: Path, index: int) -> Path:
    return folder / (_FIRST_FILE if index == 0 else f"checkpoint-{index + 1}.pt")


def write_checkpoint(path: Path, run: Run, has_ended: bool) -> None:
    written, recorded = run.written if has_ended else {}, run.recorded
    weights, teacher = [x.double() for x in written.get("weights", ())], written.get("teacher")
    state = run.engine.snapshot()
    block = state.block_start
    checkpoint = Checkpoint(
        settings=run.settings[-1],
        fingerprints=run.signature.fingerprints,
        rule_numbers=run.signature.code,
        planned_times=torch.tensor(run.times.points),
        first_example=run.engine.start.example,
        first_weight=run.carry.weight,
        first_teacher=run.carry.teacher,
        written_back=fingerprint(torch.cat(weights)) if weights else None,
        teacher_written_back=None if teacher is None else fingerprint(teacher),
        was_stopped=run.was_stopped,
        example=run.engine.example,
        t=run.t,
        students=state.rows,
        basis=run.engine.form.basis(state.rows),
        scalars=state.scalars,
        rule_state=state.memory,
        block_start=None if block is None else [block[0], *block[1][:4]],
        exponents=state.exponents,
        diverged_at=torch.tensor(run.diverged_at),
        times=torch.tensor(recorded.times),
        values={name: torch.tensor(value) for name, value in recorded.values.items()},
    )
    header, buffer = {"format_version": FORMAT_VERSION, "torchonline": __version__}, io.BytesIO()
    torch.save(header | tree_map_only(Tensor, lambda x: x.cpu(), vars(checkpoint)), buffer)
    write_atomically(path, buffer.getvalue())


def read_checkpoint(path: Path) -> Checkpoint:
    content = io.BytesIO(path.read_bytes())
    try:
        if zipfile.ZipFile(content).testzip() is not None:  # torch.load skips the checksums
            raise zipfile.BadZipFile("a checksum does not match")
        content.seek(0)
        stored = torch.load(content, map_location="cpu", weights_only=True)
        version = stored.pop("format_version")
        if version <= FORMAT_VERSION:
            del stored["torchonline"]
            return Checkpoint(**old_formats.upgraded(stored, version))
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"Cannot resume: {path} is damaged, or holds more than tensors and plain values."
        ) from error
    except Exception as error:  # a damaged archive fails in many ways
        raise ValueError(
            f"Cannot resume: {path} is damaged ({error}). Restore it from a copy, or start "
            "another run with resume=False."
        ) from error
    raise ValueError(
        f"Cannot resume: {path} has the format version {version}, which is newer than this "
        f"torchonline ({__version__}, format {FORMAT_VERSION}) reads. Upgrade torchonline."
    )


def resumed(
    found: SavedFit,
    start: Callable[[Model, TrainerConfig, Carry, FitTimes], Run],
    model: Model,
    config: TrainerConfig,
    carry: Carry,
    times: FitTimes,
) -> Run:
    """`start` the run as the saved fit began, and bring it to the checkpoint's state."""
    path, saved, is_replay = found
    if (before := saved.settings["device"]) != model.device.type:
        raise _mismatch(
            path,
            f"device was {before!r} and is now {model.device.type!r}, which draws other examples "
            "from the same seed",
        )
    if config.seed_was_drawn:
        config = replace(config, seed=saved.settings["seed"])
    points = with_stored_times(times.points, saved.planned_times.numpy())
    if (np.diff(points := points.clip(times.start, times.end)) > 0).all():
        times = replace(times, points=points)
    carry = _saved_carry(path, saved, carry, model).into(model)
    if carry.teacher is not None:  # the checkpoint's may differ from the module's by rounding
        model = replace(model, teacher_factor=factorised(carry.teacher)[0])
    # "auto" may find a faster engine than the version that wrote the checkpoint did.
    ran_on = {k: saved.settings[k] for k in ("engine", "backend") if getattr(config, k) == "auto"}
    try:
        run = start(model, replace(config, **ran_on), carry, times)
    except CannotRun:  # the settings will name what has changed
        run = start(model, config, carry, times)
    _check_same_fit(found, run)
    _restore(run, path, saved)
    run.is_replay = is_replay
    if is_replay and not run.is_done and not run.was_stopped:
        run.was_interrupted = True
        warn(
            f"The fit in {path} was interrupted at t = {saved.t:g}, and another fit went on from "
            f"there. So this call ends there too, short of t_max={times.end:g}."
        )
    return run


def _mismatch(path: Path, change: str) -> CheckpointMismatch:
    keep = f" To keep the earlier fits only, delete {path.name} and any later ones."
    return CheckpointMismatch(
        f"Cannot resume from {path}: it has other settings: {change}. "
        f"{_FIX}{keep * (path.name != _FIRST_FILE)}"
    )


def _check_same_fit(found: SavedFit, run: Run) -> None:
    """Raise unless `run` is the saved fit, or the last saved fit with a later `t_max`."""
    saved, name = found.checkpoint, "the sampled times"
    ignore = {"theory", "fluctuations"}
    if not found.is_replay and run.times.end > saved.settings["t_max"]:
        ignore |= {"t_max", "times", name}
    before = Signature(
        saved.settings, saved.fingerprints, saved.rule_numbers, {name: saved.planned_times}
    )
    times = torch.from_numpy(run.times.points)
    now = replace(run.signature, settings=run.settings[-1], exact={name: times})
    if changes := before.diff(now, ignore):
        texts = (text + _WEIGHTS_HINT * ("weights" in key) for key, text in changes.items())
        raise _mismatch(found.path, "; ".join(texts))


def _saved_carry(path: Path, saved: Checkpoint, carry: Carry, model: Model) -> Carry:
    """What the saved fit started from. The modules may be as it found them, or as it left them."""
    weight, readouts, teacher = carry.weight, carry.readouts, carry.teacher

    def first(whose: str, now: Tensor | None, found: Tensor | None, left: Tensor | None) -> Any:
        if now is None and found is None:
            return None
        if found is not None and (_matches(now, left) or _matches(now, fingerprint(found))):
            return found.to(now)
        raise _mismatch(path, f"{whose} weights differ{_WEIGHTS_HINT}")

    if readouts is not None and _matches(weight, saved.written_back):
        keys = map(student_key, saved.settings.get("learners", [None]))
        found = [x for key in keys for x in saved.settings[f"{key}.readout"] or []]
        entries = [i for i in model.readout_entries if i < saved.scalars.shape[1]]
        is_as_left = _matches(readouts, fingerprint(saved.scalars[0, entries]))
        if is_as_left and len(found) == len(readouts):
            readouts = readouts.new_tensor(found)
    weight = first("the student's", weight, saved.first_weight, saved.written_back)
    # Where only one of the two teachers drifts, the settings will name that difference.
    drifted = "teacher.drift" in saved.settings
    begins_to_drift = teacher is not None and not drifted and saved.first_teacher is None
    ceases_to_drift = teacher is None and drifted and weight is not None
    if not (begins_to_drift or ceases_to_drift):
        teacher = first("the teacher's", teacher, saved.first_teacher, saved.teacher_written_back)
    return replace(
        carry, example=saved.first_example, weight=weight, readouts=readouts, teacher=teacher
    )


def _matches(values: Tensor | None, mark: Tensor | None) -> bool:
    return values is not None and mark is not None and same_fingerprint(mark, fingerprint(values))


def _restore(run: Run, path: Path, saved: Checkpoint) -> None:
    engine = run.engine

    def placed(part: Tensor) -> Tensor:  # an optimiser keeps its step count on the host
        return part.to(run.model.device) if part.ndim else part

    def state_of(rows: Tensor, scalars: Tensor, memory: Any, exponents: Any = None) -> EngineState:
        if saved.basis is not None:
            rows = engine.from_basis(rows, saved.basis)
        if exponents is None:
            rows, exponents = old_formats.with_unstored_exponents(engine, placed(rows))
        return EngineState(*tree_map_only(Tensor, placed, (rows, scalars, memory, exponents)))

    state = state_of(saved.students, saved.scalars, saved.rule_state, saved.exponents)
    if saved.block_start is not None:
        example, *parts = saved.block_start
        state = state._replace(block_start=(example, state_of(*parts)))
    engine.restore(saved.example, state)
    values = {name: value.numpy() for name, value in saved.values.items()}
    if saved.exponents is None:
        values = old_formats.with_present_errors(run.model, values)
    run.restore(History(saved.times.numpy(), values), saved.t, saved.diverged_at.numpy())
    run.was_stopped = saved.was_stopped
    if saved.basis is None and engine.form.is_left_to_rounding():
        old_formats.check_unstored_basis(run, path)
