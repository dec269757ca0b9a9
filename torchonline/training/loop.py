"""Runs a prepared fit, with its callbacks, logs and checkpoints, until it ends or is stopped."""

import operator
import signal
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .._support.messages import time_bar
from ..dynamics.building import is_unchanged
from ..results.result import Result
from .callbacks import Event
from .interrupts import deferred_signals
from .resuming import take_checkpoint
from .run_log import RunLog
from .stage import Options, Stage

CHECKPOINT_SECONDS = 30.0


@dataclass
class Control:
    """How a caller that runs many trainers at once steers one of them."""

    threads: int | None = None  # in place of torch.get_num_threads()
    cancelled: threading.Event = field(default_factory=threading.Event)  # acts as Ctrl-C does
    predict: Callable[..., Any] = operator.call  # calls the function that gives a first theory

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Control, ()  # cancelling a trainer does not cancel its copy


class Loop:
    """`commit` makes the stage the trainer's state, and returns the result so far.

    `change_detector` makes a function that raises once a callback has changed the problem.
    """

    def __init__(
        self,
        stage: Stage,
        options: Options,
        log: RunLog | None,
        control: Control,
        commit: Callable[[Stage], Result],
        change_detector: Callable[[], Callable[[], None]],
    ) -> None:
        self._stage, self._fit, self._options = stage, stage.fit, options
        self._log, self._control, self._commit = log, control, commit
        self._change_detector, self._is_consistent = change_detector, True

    def run(self) -> Result:
        fatal = (signal.SIGINT,) if self._log is None else (signal.SIGINT, signal.SIGTERM)
        while True:
            with deferred_signals(*fatal) as signals:
                try:
                    self._stage.was_interrupted = True
                    self._begin()
                    self._stage.was_interrupted = not self._train(signals)
                except BaseException as error:
                    if self._is_consistent:  # a callback or the disk failed, not the engine
                        self._end(keep_on_disk=not isinstance(error, OSError))
                    raise
                result = self._end(keep_on_disk=True)
                self._tell("on_end")
            if not self._stage.was_interrupted:
                return result
            if self._control.cancelled.is_set():
                raise KeyboardInterrupt
            # The program's own signal handler has returned, so it wants the fit to go on.

    def _begin(self) -> None:
        stage = self._stage
        if self._log is not None:
            self._log.write_checkpoint(stage.index, take_checkpoint(stage, has_ended=False))
            self._log.begin(stage)

    def _train(self, signals: list[int]) -> bool:
        """False if it was interrupted."""
        stage, fit, log = self._stage, self._fit, self._log
        check_unchanged = self._change_detector()
        self._tell("on_start")
        if stage.was_stopped and self._tell("on_point"):  # a resumed script stops where it did
            return True
        stage.was_stopped = False
        pace = fit.pace(point_by_point=bool(self._options.callbacks))
        progress = time_bar(self._options.progress, fit.schedule.t_max)
        due = time.monotonic() + CHECKPOINT_SECONDS
        try:
            while not fit.is_done:
                if signals or self._control.cancelled.is_set():
                    return False
                check_unchanged()
                self._is_consistent = False
                points = fit.advance(pace)
                self._is_consistent = True
                progress.update(fit.t)
                if log is not None:
                    log.write_points(stage.shown(points))
                if len(points) and self._tell("on_point"):
                    stage.was_stopped = True
                    break
                if log is not None and time.monotonic() >= due:
                    log.write_checkpoint(stage.index, take_checkpoint(stage, has_ended=False))
                    due = time.monotonic() + CHECKPOINT_SECONDS
            return True
        finally:
            progress.close(fit.t)

    def _tell(self, method: str) -> bool:
        """Whether any callback asks to stop."""
        if not self._options.callbacks:
            return False
        event = Event.of(self._fit.t, self._fit.current_values())
        answers = [getattr(callback, method)(event) for callback in self._options.callbacks]
        return any(answers)

    def _end(self, keep_on_disk: bool) -> Result:
        stage = self._stage
        if stage.was_stopped:  # now, before anyone changes the rule
            is_same = is_unchanged(stage.model)
            stage.prediction = stage.prediction.ended_at(self._fit.t, is_same)
        result = self._commit(stage)
        if self._log is not None:
            self._log.note(stage)
        if self._log is not None and keep_on_disk:
            self._log.write_checkpoint(
                self._stage.index, take_checkpoint(self._stage, has_ended=True)
            )
            # Drawing takes most of a second, which Ctrl-C should not wait for.
            self._log.write_result(result, with_picture=not self._stage.was_interrupted)
        return result
