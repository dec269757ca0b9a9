"""Feeds points to an executor, a few at a time, and stops them on Ctrl-C or SIGTERM."""

import ctypes
import queue
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from typing import Any

from .._support.messages import ProgressBar
from ..results.folder import Folder
from ..training.loop import deferred_signals
from .grid import GridPoint
from .helpers import HelperPool
from .job_base import FolderFailed, Job, JobSpec, run_point
from .point_result import PointResult, SweepError
from .turns import Turns

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.3
_MOST_SUBMITTED = 1000  # to an executor that does not say how many workers it has


def start_workers(executor: Any) -> None:
    """Check the argument `executor`, and make a pool of processes start them now."""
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


class Dispatcher:
    """Runs a job of this `kind` for each point, on `executor` or on `threads` threads of its own.

    `folder` is the sweep's. Only points on the dispatcher's own threads write into it themselves.
    """

    def __init__(
        self,
        kind: type[Job],
        spec: JobSpec,
        executor: Executor | None,
        threads: int,
        folder: Folder | None,
    ) -> None:
        self._kind, self._spec, self._turns = kind, spec, Turns()
        self._executor, self._threads, self._folder = executor, threads, folder

    def run(
        self,
        points: Sequence[GridPoint],
        receive: Callable[[GridPoint, PointResult], None],
        *,
        may_show_progress: bool = True,
    ) -> None:
        """Calls `receive` once for each point, in this thread and in the order that they end."""
        left = dict.fromkeys(points)

        def count(point: GridPoint, result: PointResult) -> None:
            receive(point, result)
            del left[point]

        # If the program's own signal handler returns, the remaining points are started again.
        while left:
            with deferred_signals(with_sigterm=self._folder is not None) as signals:
                # miniters=0 keeps the bar's clock going through a long point.
                shown = None if may_show_progress else False
                bar = ProgressBar(shown, len(points), unit="point", miniters=0, smoothing=0)
                count_of_helpers = self._threads if self._executor is None else 0
                helpers = HelperPool(count_of_helpers, len(left), self._turns.give)
                window = self._window_for(list(left), count, helpers)
                try:
                    while left and not signals:
                        window.step(signals)
                        helpers.poll()
                        bar.update(len(points) - len(left))
                except Exception:  # a faulty build or a full disk: keep no further points
                    window.stop(keeps_finished=False)
                    raise
                finally:
                    with closing(helpers):
                        window.stop(keeps_finished=True)
                    bar.close(len(points) - len(left))

    def _window_for(
        self,
        points: list[GridPoint],
        receive: Callable[[GridPoint, PointResult], None],
        helpers: HelperPool,
    ) -> "_Window":
        workers = min(self._threads, len(points))
        share, spare = divmod(self._threads, workers)
        favoured = set(points[:spare])

        def job_for(point: GridPoint) -> Job:
            job = self._kind(self._spec, point.arguments)
            if self._executor is None:
                job.control.threads = share + (point in favoured)
                job.control.predict = helpers.predict
                job.turns, job.control.on_more_work = self._turns, self._turns.give
                job.place = None if self._folder is None else (self._folder, point.name)
            return job

        if self._executor is None:
            pool = ThreadPoolExecutor(workers, thread_name_prefix="sweep")
            return _Window(points, job_for, receive, pool, 2 * workers, owns_executor=True)
        size = 2 * getattr(self._executor, "_max_workers", 0) or _MOST_SUBMITTED
        return _Window(points, job_for, receive, self._executor, size, owns_executor=False)


class _Window:
    """Keeps at most `size` points submitted to the executor, while the others wait."""

    def __init__(
        self,
        points: list[GridPoint],
        job_for: Callable[[GridPoint], Job],
        receive: Callable[[GridPoint, PointResult], None],
        executor: Executor,
        size: int,
        owns_executor: bool,
    ) -> None:
        self._waiting, self._job_for, self._receive = deque(points), job_for, receive
        self._executor, self._size, self._owns_executor = executor, size, owns_executor
        self._submitted: dict[Future[PointResult], tuple[GridPoint, Job]] = {}
        # A SimpleQueue may wait past its timeout if a signal arrives, and would then hold Ctrl-C.
        self._ended: queue.Queue[Future[PointResult]] = queue.Queue()

    def step(self, signals: list[int]) -> None:
        """Submit one point if there is room, and receive one if it has ended."""
        has_room = bool(self._waiting) and len(self._submitted) < self._size
        if has_room:
            self._submit(self._waiting.popleft())
        try:
            future = self._ended.get(block=not has_room, timeout=_POLL_SECONDS)
        except queue.Empty:
            return
        if not signals:  # Ctrl-C also reaches the workers; do not record that as a failure
            self._receive(self._submitted.pop(future)[0], _result_of(future))

    def _submit(self, point: GridPoint) -> None:
        job = self._job_for(point)
        try:
            future = self._executor.submit(run_point, job)
        except Exception as error:  # a pool that is broken or shut down
            future = Future()
            future.set_exception(error)
        self._submitted[future] = point, job
        future.add_done_callback(self._ended.put)
        if job.pickled is not None and job.pickled.refusal is not None:
            raise SweepError(job.pickled.refusal)  # without waiting for a cluster to send it back

    def stop(self, keeps_finished: bool) -> None:
        submitted, self._submitted = self._submitted, {}
        for future, (_, job) in submitted.items():
            future.cancel()
            job.control.cancelled.set()
        if self._owns_executor:
            _wait_for_own_threads({future: job for future, (_, job) in submitted.items()})
            self._executor.shutdown(wait=all(future.done() for future in submitted))
        for future, (point, _) in submitted.items():
            has_ended = future.done() and not future.cancelled() and future.exception() is None
            if keeps_finished and has_ended and not future.result().raised:
                self._receive(point, future.result())


def _result_of(future: Future[PointResult]) -> PointResult:
    try:
        return future.result()
    except SweepError:
        raise
    except FolderFailed as error:
        raise error.__cause__ or error from None
    except Exception as error:  # the executor's own error, as when a worker has died
        return PointResult.of_error(error)


def _wait_for_own_threads(jobs: dict[Future[PointResult], Job]) -> None:
    """Wait for cancelled fits to save a checkpoint, and interrupt builds and theories."""
    running = [future for future in jobs if not future.cancelled()]
    training = []
    for future in wait(running, _GRACE_SECONDS).not_done:
        job = jobs[future]
        if job.control.store is not None and job.control.store.is_training:
            training.append(future)
        elif (thread := job.thread) is not None:
            with suppress(AttributeError):  # only CPython has it
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
                )
    deadline = time.monotonic() + _GRACE_SECONDS
    wait(training)
    wait(running, max(0, deadline - time.monotonic()))
