"""Feeds points to an executor, a few at a time, and stops them on Ctrl-C or SIGTERM."""

import ctypes
import queue
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from contextlib import closing, suppress

from .._support.messages import ProgressBar
from ..results.folder import Signature
from ..training.interrupts import deferred_signals
from .grid import Point
from .helpers import Helpers
from .outcome import Misuse, Outcome
from .task import FolderFailed, SweepSpec, Task, run_point

_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.3
_MOST_SUBMITTED = 1000  # to an executor that does not say how many workers it has


class Dispatcher:
    """Runs points on `executor`, or else on `threads` threads of its own.

    `folder` is the sweep's. Only points on the dispatcher's own threads write into it themselves.
    """

    def __init__(
        self, plan: SweepSpec, executor: Executor | None, threads: int, folder: Signature | None
    ) -> None:
        self._plan, self._executor, self._threads, self._folder = plan, executor, threads, folder

    def run(
        self, points: Sequence[Point], receive: Callable[[Point, Outcome], None], *, trains: bool
    ) -> None:
        """Calls `receive` once for each point, in this thread and in the order that they end."""
        left = dict.fromkeys(points)
        fatal = (signal.SIGINT,) if self._folder is None else (signal.SIGINT, signal.SIGTERM)

        def count(point: Point, outcome: Outcome) -> None:
            receive(point, outcome)
            del left[point]

        # If the program's own signal handler returns, the remaining points are started again.
        while left:
            with deferred_signals(*fatal) as signals:
                # miniters=0 keeps the bar's clock going through a long point.
                shown = None if trains else False
                bar = ProgressBar(shown, len(points), unit="point", miniters=0, smoothing=0)
                helpers = Helpers(self._threads if self._executor is None else 0, len(left))
                batch = self._batch(list(left), count, trains, helpers)
                try:
                    while left and not signals:
                        batch.step(signals)
                        helpers.look_after()
                        bar.update(len(points) - len(left))
                except Exception:  # a faulty build or a full disk: keep no further points
                    batch.stop(keeps_finished=False)
                    raise
                finally:
                    with closing(helpers):
                        batch.stop(keeps_finished=True)
                    bar.close(len(points) - len(left))

    def _batch(
        self,
        points: list[Point],
        receive: Callable[[Point, Outcome], None],
        trains: bool,
        helpers: Helpers,
    ) -> "_Batch":
        workers = min(self._threads, len(points))
        share, spare = divmod(self._threads, workers)
        favoured = set(points[:spare])

        def task_for(point: Point) -> Task:
            task = Task(self._plan, point.arguments, trains)
            if self._executor is None:
                task.control.threads = share + (point in favoured)
                task.control.predict = helpers.predict
                task.folder = None if self._folder is None else (self._folder, point.name)
            return task

        if self._executor is None:
            pool = ThreadPoolExecutor(workers, thread_name_prefix="sweep")
            return _Batch(points, task_for, receive, pool, 2 * workers, owns_executor=True)
        window = 2 * getattr(self._executor, "_max_workers", 0) or _MOST_SUBMITTED
        return _Batch(points, task_for, receive, self._executor, window, owns_executor=False)


class _Batch:
    """Keeps at most `window` points submitted to the executor, while the others wait."""

    def __init__(
        self,
        points: list[Point],
        task_for: Callable[[Point], Task],
        receive: Callable[[Point, Outcome], None],
        executor: Executor,
        window: int,
        owns_executor: bool,
    ) -> None:
        self._waiting, self._task_for, self._receive = deque(points), task_for, receive
        self._executor, self._window, self._owns_executor = executor, window, owns_executor
        self._submitted: dict[Future[Outcome], tuple[Point, Task]] = {}
        self._ended: queue.SimpleQueue[Future[Outcome]] = queue.SimpleQueue()

    def step(self, signals: list[int]) -> None:
        """Submit one point if there is room, and receive one if it has ended."""
        has_room = bool(self._waiting) and len(self._submitted) < self._window
        if has_room:
            self._submit(self._waiting.popleft())
        try:
            future = self._ended.get(block=not has_room, timeout=_POLL_SECONDS)
        except queue.Empty:
            return
        if not signals:  # Ctrl-C also reaches the workers; do not record that as a failure
            self._receive(self._submitted.pop(future)[0], _outcome(future))

    def _submit(self, point: Point) -> None:
        task = self._task_for(point)
        try:
            future = self._executor.submit(run_point, task)
        except Exception as error:  # a pool that is broken or shut down
            future = Future()
            future.set_exception(error)
        self._submitted[future] = point, task
        future.add_done_callback(self._ended.put)
        if task.parcel is not None and task.parcel.refusal is not None:
            raise Misuse(task.parcel.refusal)  # without waiting for a cluster to send it back

    def stop(self, keeps_finished: bool) -> None:
        submitted, self._submitted = self._submitted, {}
        for future, (_, task) in submitted.items():
            future.cancel()
            task.control.cancelled.set()
        if self._owns_executor:
            _wait_for_own({future: task for future, (_, task) in submitted.items()})
            self._executor.shutdown(wait=all(future.done() for future in submitted))
        for future, (point, _) in submitted.items():
            has_ended = future.done() and not future.cancelled() and future.exception() is None
            if keeps_finished and has_ended and not future.result().raised:
                self._receive(point, future.result())


def _outcome(future: Future[Outcome]) -> Outcome:
    try:
        return future.result()
    except Misuse:
        raise
    except FolderFailed as error:
        raise error.__cause__ or error from None
    except Exception as error:  # the executor's own: a worker has died, say
        return Outcome.of_error(error)


def _wait_for_own(tasks: dict[Future[Outcome], Task]) -> None:
    """Wait for cancelled fits to save a checkpoint, and interrupt builds and theories."""
    running = [future for future in tasks if not future.cancelled()]
    training = []
    for future in wait(running, _GRACE_SECONDS).not_done:
        task = tasks[future]
        if task.log is not None and task.log.has_begun:
            training.append(future)
        elif (thread := task.thread) is not None:
            with suppress(AttributeError):  # only CPython has it
                ctypes.pythonapi.PyThreadState_SetAsyncExc(
                    ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
                )
    deadline = time.monotonic() + _GRACE_SECONDS
    wait(training)
    wait(running, max(0, deadline - time.monotonic()))
