"""The state of one fit on disk. A trainer's k-th fit has the k-th file.

A script that is run again makes the same calls, and each call finds its own checkpoint. So a
checkpoint needs nothing from the fits before it: replaying them rebuilds its starting point.
"""

import io
import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._support.files import write_atomically
from .._support.fingerprints import same_fingerprint
from .._support.version import __version__
from .old_formats import upgraded
from .settings import changed_number, changed_settings

FORMAT_VERSION = 3
_FIX = "Repeat the original settings, or start another run with resume=False or a new log_dir."


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Tensors and plain values only, so that it loads with `weights_only=True`."""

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
    # As `first_weight` and `written_back`, for a teacher that drifts.
    first_teacher: Tensor | None = None
    teacher_written_back: Tensor | None = None
    # Where it lies inside an engine's block: the example at its start, and a `EngineState`'s parts.
    block_start: list[Any] | None = None


def checkpoint_path(folder: Path, index: int) -> Path:
    return folder / ("checkpoint.pt" if index == 0 else f"checkpoint-{index + 1}.pt")


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    buffer = io.BytesIO()
    torch.save(
        {"format_version": FORMAT_VERSION, "torchonline": __version__} | vars(checkpoint), buffer
    )
    write_atomically(path, buffer.getbuffer())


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
            return Checkpoint(**upgraded(stored, version))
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


class OtherFit(ValueError):
    """A sound checkpoint, but not of the fit that was asked for."""


def refusal(path: Path, cause: str) -> OtherFit:
    is_later = path != checkpoint_path(path.parent, 0)
    keep = f" To keep the earlier fits only, delete {path.name} and any later ones." * is_later
    return OtherFit(f"Cannot resume from {path}: {cause}. {_FIX}{keep}")


def check_same_fit(
    path: Path,
    saved: Checkpoint,
    settings: dict[str, Any],
    fingerprints: dict[str, Tensor],
    rule_numbers: dict[str, Any],
    times: np.ndarray,
    may_extend: bool,
) -> None:
    """Raise unless this is the saved fit, or (if `may_extend`) that fit with a later `t_max`."""
    extends = may_extend and settings["t_max"] > saved.settings["t_max"]
    # The fingerprint of the weights covers the measured cosines, with a tolerance.
    free = {"theory", "fluctuations", "teacher.cosine", "teacher.mutual_cosine"}
    free |= {"t_max", "times"} if extends else set()
    if differences := changed_settings(saved.settings, settings, free):
        raise refusal(path, "it has other settings: " + "; ".join(differences))
    for name, value in saved.fingerprints.items():
        if name not in fingerprints or not same_fingerprint(value, fingerprints[name]):
            hint = " (torch.manual_seed makes them repeat)" if "weights" in name else ""
            raise refusal(path, f"it has other settings: {name} differ{hint}")
    if change := changed_number(saved.rule_numbers, rule_numbers):
        raise refusal(path, f"it has other settings: {change}")
    planned = saved.planned_times.numpy()
    if not extends and not np.array_equal(planned, times):
        raise refusal(path, "it has other settings: the sampled times differ")
