"""Trains a prepared run, with its callbacks, logs and checkpoints, until it ends or is stopped."""

import operator
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from .._support.messages import time_bar
from ..dynamics.building import is_unchanged
from ..results.result import Result
from .callbacks import CallbackEvent
from .config import TrainerConfig
from .run import Run
from .signature import Signature
from .store import RunStore

CHECKPOINT_SECONDS = 30.0


@dataclass
class FitControl:
    """Where a fit writes and what it may use. A sweep sets this for each of its points."""

    store: RunStore | None = None  # in place of the trainer's own
    threads: int = 0  # 0 stands for torch.get_num_threads()
    cancelled: threading.Event = field(default_factory=threading.Event)  # acts as Ctrl-C does
    predict: Callable[..., Any] = operator.call  # calls the function that gives a first theory
    on_more_work: Callable[[], object] = lambda: None  # is called after each chunk but the last
    on_stop: Callable[[], object] = lambda: None  # is called if a callback stops the fit
    is_model_checked: bool = False  # whether nothing can have changed since the last check

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return FitControl, ()  # a copy of a point's trainer is no part of the sweep


class TrainingLoop:
    """Advances a run chunk by chunk, and does everything that happens between the chunks.

    Args:
        commit: makes the run the trainer's state, and returns the result so far.
        signature: returns the present signature of all that a callback must not change.
    """

    def __init__(
        self,
        run: Run,
        config: TrainerConfig,
        control: FitControl,
        commit: Callable[[Run], Result],
        signature: Callable[[], Signature],
    ) -> None:
        self._run, self._config, self._control, self._store = run, config, control, control.store
        self._commit, self._signature = commit, signature
        self._is_consistent = True  # false while the replicas may stand at different examples

    def finish(self) -> Result:
        run, store = self._run, self._store
        while True:
            with deferred_signals(with_sigterm=store is not None) as signals:
                try:
                    run.was_interrupted = True
                    if store is not None:
                        store.begin(run)
                    run.was_interrupted = not self._train(signals)
                except BaseException as error:
                    if self._is_consistent:  # a callback or the disk failed, not the engine
                        self._end(may_write=not isinstance(error, OSError))
                    raise
                result = self._end(may_write=True)
                self._call_back("on_end")
            if not run.was_interrupted:
                return result
            if self._control.cancelled.is_set():
                raise KeyboardInterrupt
            # The program's own signal handler has returned, so it wants the fit to go on.

    def _train(self, signals: list[int]) -> bool:
        """Returns False if it was interrupted."""
        run, store, config = self._run, self._store, self._config
        before = self._signature().copied() if config.callbacks else None
        self._call_back("on_start")
        if run.was_stopped and self._call_back("on_point"):  # a resumed script stops where it did
            return True
        run.was_stopped = False
        chunk = run.first_chunk(point_by_point=bool(config.callbacks))
        bar = time_bar(config.progress, run.times.end)
        due, has_called_back = time.monotonic() + CHECKPOINT_SECONDS, True
        try:
            while not run.is_done:
                if signals or self._control.cancelled.is_set():
                    return False
                if before is not None and has_called_back:
                    self._refuse_changes(before)
                self._is_consistent = False
                points = run.advance(chunk)
                self._is_consistent = True
                if not run.is_done:
                    self._control.on_more_work()
                bar.update(run.t)
                if store is not None:
                    store.write_points(run.shown(points))
                if (has_called_back := len(points) > 0) and self._call_back("on_point"):
                    run.was_stopped = True
                    break
                if store is not None and time.monotonic() >= due:
                    store.write_checkpoint(run, has_ended=False)
                    due = time.monotonic() + CHECKPOINT_SECONDS
            return True
        finally:
            bar.close(run.t)

    def _refuse_changes(self, before: Signature) -> None:
        """A fit reads its rule and modules once, so a callback's change would have no effect."""
        if changes := before.diff(self._signature()):
            raise RuntimeError(
                f"A callback changed {next(iter(changes))}, which a running fit cannot follow. "
                "Return True from on_point, make the change and call fit again; or let the rule "
                "read s.t."
            )

    def _call_back(self, method: str) -> bool:
        """Call this method of every callback. Returns whether any asks to stop."""
        if not self._config.callbacks:
            return False
        event = CallbackEvent.of(self._run.t, self._run.current_values())
        answers = [getattr(callback, method)(event) for callback in self._config.callbacks]
        return any(answers)

    def _end(self, may_write: bool) -> Result:
        run = self._run
        if run.was_stopped:  # now, before anyone changes the rule
            run.prediction = run.prediction.ended_at(run.t, is_unchanged(run.model))
            self._control.on_stop()
        result = self._commit(run)
        if self._store is not None:
            self._store.note_variables(run)
            if may_write:
                self._store.end(run, result, self._control.cancelled.is_set())
        return result


@contextmanager
def deferred_signals(with_sigterm: bool) -> Iterator[list[int]]:
    """Hold back Ctrl-C, and SIGTERM if asked, until the end or until a second Ctrl-C.

    Yields the list of the signals that have come.
    """
    pending: list[int] = []
    previous: dict[int, Any] = {}

    def deliver() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)
        previous.clear()
        if pending:
            signal.raise_signal(pending[-1])

    def hold(number: int, frame: Any) -> None:
        pending.append(number)
        if pending.count(signal.SIGINT) > 1:
            deliver()

    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM)[: 1 + with_sigterm]:
            if signal.getsignal(number) not in (signal.SIG_IGN, None):
                previous[number] = signal.signal(number, hold)
    try:
        yield pending
    finally:
        if previous:
            deliver()
