"""One trainer for each point of a grid, and one labelled result."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from .._support import arguments
from .._support.seeds import GLOBAL_GENERATORS
from .._support.threads import one_torch_thread
from ..results.folder import check_log_dir
from ..results.result import SweepResult
from ..training.schedule import ResumedTimes, make_schedule
from ..training.trainer import Trainer
from . import old_points, report
from .assembly import assemble
from .dispatch import Dispatcher
from .grid import Grid, Point
from .identity import differences
from .outcome import Misuse, Outcome
from .store import Store, opened
from .task import SweepSpec

_BYTES_FOR_TIME = 64  # the least for a point: four variables, in its outcome and in the result


def sweep(
    build: Callable[..., Trainer],
    grid: Mapping[str, Iterable[Any]],
    *,
    t_max: float,
    times: Any = 201,
    seed: int = 0,
    log_dir: str | PathLike | None = None,
    executor: Executor | None = None,
    resume: bool = False,
) -> SweepResult:
    """Fit `build(**point)` at every point of `grid`; the result has a dimension for each key.

    A point gives the numbers of `torch.manual_seed(seed); build(**point).fit(t_max, times=times)`
    on every executor. One that raises or diverges is recorded in `result.failure` and reported in
    one warning at the end. What a point lacks is NaN.

    Args:
        build: returns a `Trainer` without a `log_dir`, whose student it has just made.
        grid: a list of values for each of `build`'s arguments.
        seed: seeds the global generators before each `build`.
        log_dir: the folder for a TensorBoard run of each point, the finished points and
            `result.nc`. If it is taken, a warning names the folder that is used instead.
        executor: any `concurrent.futures.Executor`, such as Dask's `client.get_executor()`.
            None shares out `torch.get_num_threads()` threads of this process, and on Linux
            sends long theories to as many helper processes.
        resume: keep the points that `log_dir` holds, and run the others.
    """
    points = Grid(grid)
    _check_build(build, points)
    schedule = make_schedule(0.0, t_max, times, size=1, recorded_now=False)
    count, each = len(points.points), len(schedule.times)
    arguments.fits_in_memory(
        f"A sweep of {count:,} points, with {each:,} times each,",
        count * each * _BYTES_FOR_TIME,
        torch.device("cpu"),
        "lower times, or use a smaller grid",
    )
    plan = SweepSpec(build, schedule.t_max, times, arguments.integer("seed", seed, 0))
    folder = check_log_dir(log_dir)
    if arguments.flag("resume", resume) and folder is None:
        raise ValueError("resume=True needs the log_dir that holds the sweep, got None.")
    _start_workers(executor)

    outcomes: dict[Point, Outcome] = {}
    store: Store | None = None

    def receive(point: Point, outcome: Outcome) -> None:
        if store is not None:
            store.keep(point, outcome, has_curves=executor is None)
        outcomes[point] = outcome

    with one_torch_thread() as threads, ExitStack() as held:
        if folder is not None:
            store = held.enter_context(
                opened(folder, resume, points, plan.t_max, schedule.times, plan.seed)
            )
            folder = store.folder
        try:
            if store is not None and resume:
                outcomes |= _finished_points(
                    store, points, Dispatcher(plan, executor, threads, None)
                )
                stored = np.concatenate([store.times, *(o.times for o in outcomes.values())])
                plan = replace(plan, times=ResumedTimes(times, np.unique(stored)))
            dispatcher = Dispatcher(plan, executor, threads, store.signature if store else None)
            dispatcher.run([p for p in points.points if p not in outcomes], receive, trains=True)
        except Misuse as error:
            raise ValueError(*error.args) from None
        except KeyboardInterrupt as interrupt:
            interrupt.result = assemble(points, outcomes, plan.seed, folder)  # type: ignore[attr-defined]
            raise
        outcomes = {point: outcomes[point] for point in points.points}
        report.raise_if_all_failed(outcomes)
        result = assemble(points, outcomes, plan.seed, folder)
        if store is not None:
            store.write_result(result)
    report.warn_once(outcomes)
    return result


def _check_build(build: Any, grid: Grid) -> None:
    if not callable(build):
        raise TypeError(f"build must be a function that returns a Trainer, got {build!r}.")
    if GLOBAL_GENERATORS._is_owned():
        raise RuntimeError("A sweep cannot run inside another's build; join their grids instead.")
    try:
        signature = inspect.signature(build, follow_wrapped=False)
    except ValueError:  # not every callable has one
        return
    try:
        signature.bind(**grid.labels)
    except TypeError as error:
        raise TypeError(
            f"build{signature} cannot be called with grid's keys, {list(grid.labels)}: {error}. "
            "Each key must name one of its arguments, and the others need defaults."
        ) from None


def _start_workers(executor: Any) -> None:
    if executor is not None and not isinstance(executor, Executor):
        hint = " Pass client.get_executor()." if hasattr(executor, "get_executor") else ""
        raise TypeError(
            f"executor must be None or an instance of concurrent.futures.Executor, got "
            f"{executor!r}.{hint}"
        )
    if isinstance(executor, ProcessPoolExecutor):
        # It forks at its first task. Later, workers would inherit the folder's lock and our
        # signal handlers, and keep both if this process were killed.
        executor.submit(int)


def _finished_points(store: Store, grid: Grid, dispatcher: Dispatcher) -> dict[Point, Outcome]:
    """The points that the folder holds. Raises unless `build` still makes the same trainers."""
    finished, identities, changed = {}, {}, {}
    for point in grid.points:
        if (outcome := store.finished(point)) is not None:
            finished[point], identities[point] = outcome, old_points.identity_of(outcome)
        elif (identity := store.started(point)) is not None:
            identities[point] = identity

    def compare(point: Point, rebuilt: Outcome) -> None:
        if rebuilt.raised:
            raise store.refusal(
                f"at {point.name}, which it holds, build now fails with {rebuilt.failure}"
            )
        if changes := differences(identities[point], rebuilt.identity):
            raise store.refusal(
                f"it has other settings: build has changed at {point.name}, where "
                + "; ".join(changes)
            )
        if point in finished and (new := old_points.upgraded(finished[point], rebuilt)):
            changed[point] = new

    dispatcher.run(list(identities), compare, trains=False)
    for point, outcome in changed.items():
        store.keep(point, outcome, has_curves=False)
    return finished | changed
