"""TensorBoard's event files. Writes are synchronous, so a failure reaches the caller."""

import io
import json
import math
import struct
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2
from tensorboard.plugins.text.metadata import create_summary_metadata
from tensorboard.summary.writer.record_writer import RecordWriter

from .._support.files import append_bytes, texts_without_folders
from .charts import Curves, joint_charts
from .own_files import event_files

STEPS_PER_TIME = 1000
_STATUS = "(status)"  # a column of the HParams tab; no argument can have this name


class EventFile:
    """A new TensorBoard run in `folder`: the library's earlier event files there are emptied."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        earlier = event_files(folder)
        # TensorBoard reads files in the order of their names.
        seconds, fraction = divmod(time.time_ns(), 10**9)
        self._path = folder / f"events.out.tfevents.{seconds}.{fraction:09d}.{uuid.uuid4().hex[:8]}"
        self._last_step = -1
        # The START event is what purge_step=0 writes: an open TensorBoard forgets the old points.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self.write([{"file_version": "brain.Event:2"}, {"step": 0, "session_log": start}])
        for path in earlier:  # a plain TensorBoard would stop at a file that has been deleted
            if (status := path.stat()).st_size:
                if status.st_nlink > 1:  # a backup shares its bytes
                    path.unlink()
                path.write_bytes(b"")

    def write(self, events: Iterable[Mapping[str, Any]]) -> None:
        """Append events, each given by the fields of TensorBoard's `Event`."""
        buffer, now = io.BytesIO(), time.time()
        records = RecordWriter(buffer)
        for fields in events:
            records.write(event_pb2.Event(wall_time=now, **fields).SerializeToString())
        append_bytes(self._path, buffer.getvalue())

    def write_points(self, times: np.ndarray, curves: Curves) -> None:
        """Append the curves. Where several times round to one step, only the first counts."""
        listed = {tag: curve.tolist() for tag, curve in curves.items()}  # None where masked
        events = []
        for index, t in enumerate(times.tolist()):
            if (step := round(STEPS_PER_TIME * t)) > self._last_step and listed:
                self._last_step = step
                scalars = [
                    {"tag": tag, "simple_value": curve[index]}
                    for tag, curve in listed.items()
                    if curve[index] is not None
                ]
                events.append({"step": step, "summary": {"value": scalars}})
        if events:
            self.write(events)

    def write_picture(self, png: bytes) -> None:
        """Add a picture to the Images tab, at the step of the last point."""
        width, height = struct.unpack_from(">II", png, 16)  # from the PNG's header
        image = {"encoded_image_string": png, "width": width, "height": height}
        summary = {"value": [{"tag": "curves", "image": image}]}
        self.write([{"step": max(self._last_step, 0), "summary": summary}])

    def write_settings(self, t: float, settings: Mapping[str, Any]) -> None:
        # An indented block, with JSON's escapes for line breaks, is never read as Markdown or HTML.
        lines = (
            f"    {key} = {json.dumps(value, ensure_ascii=False)}"
            for key, value in texts_without_folders(settings).items()
        )
        text = summary_pb2.Summary.Value(
            tag="settings",
            metadata=create_summary_metadata(display_name="", description=""),
            tensor=tensor_pb2.TensorProto(
                dtype=types_pb2.DT_STRING, string_val=["\n".join(lines).encode()]
            ),
        )
        values = [text, *_layout(joint_charts(settings))]
        self.write([{"step": round(STEPS_PER_TIME * t), "summary": {"value": values}}])


def _layout(charts: Mapping[str, str]) -> Iterator[dict[str, Any]]:
    """The value that shows these charts in the Custom Scalars tab, if there are any."""
    from tensorboard.plugins.custom_scalar import layout_pb2, metadata

    if charts:
        listed = [{"title": title, "multiline": {"tag": [tags]}} for title, tags in charts.items()]
        layout = layout_pb2.Layout(category=[{"title": "training and test", "chart": listed}])
        yield {
            "tag": metadata.CONFIG_SUMMARY_TAG,
            "metadata": metadata.create_summary_metadata(),
            "tensor": {"dtype": types_pb2.DT_STRING, "string_val": [layout.SerializeToString()]},
        }


def write_hparams(
    folder: Path,
    parameters: Mapping[str, bool | int | float | str],
    status: str,
    t: float,
    final: Mapping[str, float],
) -> None:
    """Make `folder` a run with these parameters, and the `final` values at the time `t`.

    There is no experiment summary. TensorBoard would take the columns from the first that it
    finds, and hide those of other sweeps; without one it takes them from all the rows.
    """
    from tensorboard.plugins.hparams import metadata, plugin_data_pb2

    start = plugin_data_pb2.SessionStartInfo()
    for name, value in {**parameters, _STATUS: status}.items():
        if isinstance(value, bool):
            start.hparams[name].bool_value = value
        elif isinstance(value, str) or not math.isfinite(value) or float(value) != value:
            start.hparams[name].string_value = str(value)
        else:
            start.hparams[name].number_value = value
    content = plugin_data_pb2.HParamsPluginData(session_start_info=start)
    row = {
        "tag": metadata.SESSION_START_INFO_TAG,
        "metadata": metadata.create_summary_metadata(content),
        "tensor": metadata.NULL_TENSOR,
    }
    # The tab starts with five metrics shown, in ASCII order: "Final" comes before "Q".
    scalars = [{"tag": f"Final/{name}", "simple_value": value} for name, value in final.items()]
    EventFile(folder).write(
        [{"step": round(STEPS_PER_TIME * t), "summary": {"value": [row, *scalars]}}]
    )
