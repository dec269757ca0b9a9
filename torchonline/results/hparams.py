"""A point's row in TensorBoard's HParams tab."""

import math
from collections.abc import Mapping
from pathlib import Path

from tensorboard.plugins.hparams import metadata, plugin_data_pb2

from .events import STEPS_PER_TIME, EventFile

_STATUS = "(status)"  # no argument can have this name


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
