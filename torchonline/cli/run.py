"""`torchonline run`: fits the trainer that a file's function returns, or sweeps it."""

import random
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numpy as np
import torch

from .._support import arguments
from .._support.reproducibility import stream_key
from ..dynamics.variables import THEORY_SUFFIX, error_variables, free_name
from ..results.folder import RUN, folder_for
from ..results.result import Result, SweepResult
from ..results.tables import SEM_SUFFIX
from ..sweeps.job_base import seeded
from ..sweeps.messages import check_function
from ..sweeps.sweep import sweep
from ..training.config import check_times
from ..training.loop import FitControl
from ..training.store import RunStore
from ..training.trainer import Trainer, config_of, controlled, own_store
from .values import keys_and_values, parse_values, refuse_text_for_flags

# The module name of the user's file. Its own might be a library's, and "__main__" would run it.
_MODULE = "__script__"
_LAST_TIMES = 5


def run_function(
    target: str,
    words: Sequence[str],
    *,
    t_max: float,
    times: str,
    seed: int,
    log_dir: str | None,
    resume: bool,
) -> int:
    """Do the command, and return its exit status: 1 if a point of a sweep has raised."""
    file, _, name = target.rpartition(":")
    if not (file and name.isidentifier()):
        raise ValueError(f"expected FILE:FUNCTION, such as margin.py:build; got {target!r}.")
    if not (path := Path(file).expanduser()).is_file():
        raise ValueError(f"there is no file {file}.")
    fixed, grid = keys_and_values(words)
    values, has_comma = parse_values("--times", times)
    options: dict[str, Any] = {"t_max": t_max, "times": values if has_comma else values[0]}
    usual_dir = Path("runs", f"{path.stem}-{name}")

    with _in_short_messages(path):
        seed = arguments.integer("--seed", seed, 0)
        check_times(0.0, **options, size=1, recorded_now=False)
        function = _loaded(path, name, seed)
        check_function(name, function, [*fixed, *grid], "a Trainer", "the command's")
        refuse_text_for_flags(function, {key: [value] for key, value in fixed.items()} | grid)
        build = partial(function, **fixed)
        result: Result
        if grid:
            where = usual_dir if log_dir is None else log_dir
            result = sweep(build, grid, **options, seed=seed, log_dir=where, resume=resume)
        else:
            with seeded(seed):
                if not isinstance(trainer := build(), Trainer):
                    raise TypeError(f"{name} must return a Trainer, got {trainer!r}.")
                result = _fit(trainer, options, log_dir, usual_dir, resume)
    _print_summary(result)
    return int(isinstance(result, SweepResult) and not all(result.settings))


def _loaded(path: Path, name: str, seed: int) -> Callable[..., Any]:
    """Run the file as `python FILE` would, but for its `__main__` part, and take its function."""
    # What the file itself draws must repeat, for resuming. With the function's own seed, a teacher
    # from there would be equal to the function's student.
    for set_seed in (torch.manual_seed, np.random.seed, random.seed):
        set_seed(stream_key(_MODULE, seed) % 2**32)
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = str(path)
    sys.path.insert(0, str(path.resolve().parent))
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    if name not in vars(module):
        own = [k for k, x in vars(module).items() if getattr(x, "__module__", "") == _MODULE]
        raise ValueError(f"{path} has no function {name}; it defines {', '.join(own) or 'none'}.")
    return vars(module)[name]


def _fit(
    trainer: Trainer, options: dict[str, Any], log_dir: str | None, usual_dir: Path, resume: bool
) -> Result:
    if (store := own_store(trainer)) is None:
        folder = folder_for(RUN, usual_dir if log_dir is None else log_dir, resume)
        store = None if folder is None else RunStore(folder)
    elif log_dir is not None or resume:
        raise ValueError(
            f"the Trainer has its own log_dir, {store.path}. Leave that out, so that --log-dir "
            "and --resume can decide."
        )
    with controlled(trainer, config_of(trainer), FitControl(store)):
        result = trainer.fit(options["t_max"], times=options["times"])
    return result or cast(Result, trainer.result)  # a subclass's fit may return nothing


@contextmanager
def _in_short_messages(path: Path) -> Iterator[None]:
    """Show warnings as plain lines, and raise errors as ValueError, with their line in the file."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(
                f"torchonline: warning: {message}", file=sys.stderr
            )
            yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        if lines := [frame.lineno for frame in frames if frame.filename == str(path)]:
            raise ValueError(f"{path}, line {lines[-1]}: {type(error).__name__}: {error}") from None
        if isinstance(error, TypeError | RuntimeError | SyntaxError):
            raise ValueError(str(error)) from None
        raise


def _print_summary(result: Result) -> None:
    """Print the errors and observables at a fit's last times, or at each point's last time."""
    table, simulation = result.summary(), result.simulation
    keys = result.failure.dims if isinstance(result, SweepResult) else ()
    errors = error_variables({name for x in result.settings for name in x.get("errors", ())})
    observed = [name for x in result.settings for name in x.get("observe", ())]
    shown = [name for name in simulation.data_vars if name in (*errors, *observed)] or ["Q"]
    columns = [*keys, "t", free_name("learner", keys)]
    columns += [f"{name}{ending}" for name in shown for ending in ("", SEM_SUFFIX, THEORY_SUFFIX)]
    last = table[table.t.isin(simulation.t.values[-(1 if keys else _LAST_TIMES) :])]
    print(last.filter(dict.fromkeys(columns)).to_string(index=False, float_format="{:.6g}".format))
    if not keys and result.theory_note:
        print(f"\n{result.theory_note}")
    print(f"\nThe {'sweep' if keys else 'run'} is in {result.log_dir}")
