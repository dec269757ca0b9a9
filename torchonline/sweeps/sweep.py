"""One trainer for each point of a grid, and one labelled result."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np
import torch

from .._support import arguments
from .._support.messages import warn
from .._support.reproducibility import GLOBAL_GENERATORS, one_torch_thread
from ..dynamics.divergence import DivergenceWarning
from ..results.folder import SWEEP, folder_for
from ..results.result import SweepResult
from ..training.config import ResumedTimes, check_times
from ..training.signature import Signature
from ..training.trainer import Trainer
from . import old_points
from .assembly import assemble
from .dispatch import Dispatcher
from .grid import Grid, GridPoint
from .job import BUILD_OR_GPU_FIT, SweepSpec
from .point_result import PointResult, SweepError
from .store import SweepStore

_BYTES_FOR_TIME = 64  # the least for a point: four variables, in its own result and the sweep's
_MOST_LISTED = 10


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
    checked = Grid(grid)
    _check_build(build, checked)
    fit_times = check_times(0.0, t_max, times, size=1, recorded_now=False)
    count, each = len(checked.points), len(fit_times.points)
    arguments.fits_in_memory(
        f"A sweep of {count:,} points, with {each:,} times each,",
        count * each * _BYTES_FOR_TIME,
        torch.device("cpu"),
        "lower times, or use a smaller grid",
    )
    spec = SweepSpec(build, fit_times.end, times, arguments.integer("seed", seed, 0))
    folder = folder_for(SWEEP, log_dir, resume)
    _start_workers(executor)

    results: dict[GridPoint, PointResult] = {}
    store: SweepStore | None = None

    def receive(point: GridPoint, result: PointResult) -> None:
        if store is not None:
            store.keep(point, result, has_curves=executor is None)
        results[point] = result

    with one_torch_thread() as threads, folder.held() if folder else nullcontext():
        if folder is not None:
            store = SweepStore(folder, checked, fit_times, spec.seed)
        path = None if store is None else store.path
        try:
            if store is not None and resume:
                results |= _finished(store, checked, Dispatcher(spec, executor, threads, None))
                stored = np.concatenate([store.times, *(x.times for x in results.values())])
                spec = replace(spec, times=ResumedTimes(times, np.unique(stored)))
            if store is not None:
                store.begin()
            missing = [point for point in checked.points if point not in results]
            Dispatcher(spec, executor, threads, folder).run(missing, receive, trains=True)
        except SweepError as error:
            raise ValueError(*error.args) from None
        except KeyboardInterrupt as interrupt:
            interrupt.result = assemble(checked, results, spec.seed, path)  # type: ignore[attr-defined]
            raise
        results = {point: results[point] for point in checked.points}
        _raise_if_all_failed(results)
        whole = assemble(checked, results, spec.seed, path)
        if store is not None:
            store.write_result(whole)
    _warn_once(results)
    return whole


def _check_build(build: Any, grid: Grid) -> None:
    if not callable(build):
        raise TypeError(f"build must be a function that returns a Trainer, got {build!r}.")
    if GLOBAL_GENERATORS._is_owned():
        raise RuntimeError("A sweep cannot run inside another's build; join their grids instead.")
    if BUILD_OR_GPU_FIT._is_owned():
        raise RuntimeError("A sweep cannot run inside another's fit on a GPU; run it afterwards.")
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


def _finished(
    store: SweepStore, grid: Grid, dispatcher: Dispatcher
) -> dict[GridPoint, PointResult]:
    """The points that need not run again. Raises unless `build` still makes the same trainers."""
    finished, signatures, upgraded, outdated = {}, {}, {}, set()
    for point in grid.points:
        if (result := store.finished(point)) is not None:
            finished[point], signatures[point] = result, old_points.stored_signature(result)
        elif (signature := store.started(point)) is not None:
            signatures[point] = signature

    def compare(point: GridPoint, rebuilt: PointResult) -> None:
        if rebuilt.raised:
            raise store.refusal(
                f"at {point.name}, which it holds, build now fails with {rebuilt.failure}"
            )
        before = signatures[point]
        unknown = {"fluctuations"} - before.settings.keys()  # format 1 did not store it
        if changes := before.diff(Signature.from_json(rebuilt.identity), unknown):
            raise store.refusal(
                f"it has other settings: build has changed at {point.name}, where "
                + "; ".join(changes.values())
            )
        if point not in finished:
            return
        # Other callbacks are allowed, but they may not stop this point where the old ones did.
        if stopped_by := finished[point].identity.get("callbacks"):
            now = Signature.from_json(rebuilt.identity["callbacks"])
            if Signature.from_json(stopped_by).diff(now):
                outdated.add(point)
        elif new := old_points.upgraded(finished[point], rebuilt):
            upgraded[point] = new

    dispatcher.run(list(signatures), compare, trains=False)
    for point in outdated:
        store.discard(point)
    for point, result in upgraded.items():
        store.keep(point, result, has_curves=False)
    return {point: x for point, x in (finished | upgraded).items() if point not in outdated}


def _raise_if_all_failed(results: Mapping[GridPoint, PointResult]) -> None:
    if all(result.raised for result in results.values()):
        error = RuntimeError(f"Every point of the sweep failed:{_listed(results)}")
        error.add_note(f"\nThe first of them:\n{next(iter(results.values())).traceback}")
        raise error


def _warn_once(results: Mapping[GridPoint, PointResult]) -> None:
    for message in dict.fromkeys(m for result in results.values() for m in result.warnings):
        warn(message)
    if bad := {point: result for point, result in results.items() if result.failure}:
        # Silencing divergences must not hide errors.
        has_errors = any(result.raised for result in bad.values())
        warn(
            f"{len(bad)} of {len(results)} points {'failed' if has_errors else 'diverged'}; "
            f"result.failure has each cause:{_listed(bad)}",
            RuntimeWarning if has_errors else DivergenceWarning,
        )


def _listed(results: Mapping[GridPoint, PointResult]) -> str:
    errors_first = sorted(results.items(), key=lambda item: not item[1].raised)
    lines = [f"\n  {point.name}: {result.failure}" for point, result in errors_first]
    rest = len(lines) - _MOST_LISTED
    return "".join(lines[:_MOST_LISTED]) + (f"\n  and {rest} more." if rest > 0 else "")
