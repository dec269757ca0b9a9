"""One TensorBoard run. Writes are synchronous, so a failure reaches the caller."""

import io
import json
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter

from .._support.files import append_bytes

STEPS_PER_TIME = 1000
_TAGS = ("eps_g", "R_J", "Q", "R", "l", "eps_test")


class EventFile:
    """Starts the run in `folder` afresh: its earlier event files are removed."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = list(folder.glob("events.out.tfevents.*"))
        # TensorBoard reads files in the order of their names.
        seconds, fraction = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{fraction:09d}.{uuid.uuid4().hex[:8]}"
        self._last_step = -1
        # The START event is what purge_step=0 writes: an open TensorBoard forgets the old points.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self.write([{"file_version": "brain.Event:2"}, {"step": 0, "session_log": start}])
        for path in earlier:
            path.unlink()

    def write(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Append events, each given by the fields of TensorBoard's `Event`."""
        buffer, now = io.BytesIO(), time.time()
        records = RecordWriter(buffer)
        for fields in events:
            records.write(event_pb2.Event(wall_time=now, **fields).SerializeToString())
        append_bytes(self._path, buffer.getvalue())

    def write_points(
        self, times: np.ndarray, values: Mapping[str, np.ndarray], watched: Sequence[str]
    ) -> None:
        """The first point of each step. Equal steps keep smoothing from pulling curves apart."""
        series = {tag: values[tag] for tag in _TAGS if tag in values}
        if "eps_watch" in values:
            series |= {
                f"eps_watch/{name}": values["eps_watch"][:, i] for i, name in enumerate(watched)
            }
        events = []
        for index, t in enumerate(times.tolist()):
            if (step := round(STEPS_PER_TIME * t)) > self._last_step and series:
                self._last_step = step
                scalars = [
                    {"tag": tag, "simple_value": curve[index]} for tag, curve in series.items()
                ]
                events.append({"step": step, "summary": {"value": scalars}})
        if events:
            self.write(events)

    def write_settings(self, t: float, settings: Mapping[str, Any]) -> None:
        # An indented block, with JSON's escapes for line breaks, is never read as Markdown or HTML.
        lines = (
            f"    {key} = {json.dumps(value, ensure_ascii=False)}"
            for key, value in settings.items()
        )
        text = summary_pb2.Summary.Value(
            tag="settings",
            metadata=create_summary_metadata(display_name="", description=""),
            tensor=tensor_pb2.TensorProto(
                dtype=types_pb2.DT_STRING, string_val=["\n".join(lines).encode()]
            ),
        )
        self.write([{"step": round(STEPS_PER_TIME * t), "summary": {"value": [text]}}])
