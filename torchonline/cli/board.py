"""TensorBoard on this machine, opened on the main charts."""

import itertools
import json
import logging
import time
from pathlib import Path
from urllib.parse import quote

from .._support import arguments
from ..results.charts import COUNTED_ERRORS, GAP, MAIN_VARIABLES, OTHER_ERRORS, is_observable_tag

_FLAGS = [
    "--host=127.0.0.1",
    # The default of 1,000 thins long curves, and 0 shows none.
    "--samples_per_plugin=scalars=100000",
    # The fast loader is a second process, which would outlive a killed server.
    "--load_fast=false",
    # Without these it waits for ever on a file that has been deleted, or ignores an old one.
    "--reload_multifile=true",
    "--reload_multifile_inactive_secs=-1",
]
_MOST_PINNED = 10  # some versions of TensorBoard take no more
_MOST_RUNS_READ = 200


def serve(folder: Path, port: int | None) -> None:
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder}; `torchonline demo` makes some runs.")
    if port is not None:
        arguments.number("--port", port, 0, 65535)
    address = _first_page(_launch(folder, port), folder)
    print(f"TensorBoard is at {address} (Ctrl-C stops it)", flush=True)
    while True:  # on Windows Ctrl-C interrupts a sleep, but not a wait for a lock
        time.sleep(3600)


def _launch(folder: Path, port: int | None) -> str:
    from tensorboard import program

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        board = program.TensorBoard()
    except ModuleNotFoundError as error:  # 2.20 needs pkg_resources, which new setuptools lacks
        raise OSError(
            f"TensorBoard cannot start ({error}); run `pip install --upgrade tensorboard`."
        ) from error
    ports = [] if port is None else [f"--port={port}"]
    board.configure(["tensorboard", f"--logdir={folder.resolve()}", *_FLAGS, *ports])
    try:
        return board.launch()
    except program.TensorBoardServerException as error:
        raise OSError(error.msg) from error


def _pinned_tags(folder: Path) -> list[str]:
    """The tags of the main charts. Learners' names are in the tags, so the runs are read."""
    from ..results.events import first_tags

    files = itertools.islice(folder.rglob("simulation/events.out.tfevents.*"), _MOST_RUNS_READ)
    found = dict.fromkeys(tag for path in sorted(files) for tag in first_tags(path))

    def of_learners(*names: str) -> list[str]:
        return [tag for name in names for tag in found if tag.startswith(f"{name}/")]

    # In an empty folder, runs are yet to come.
    pinned = [*MAIN_VARIABLES, f"{GAP}/eps_g"] if "Q" in found or not of_learners("Q") else []
    pinned += [tag for tag in (*OTHER_ERRORS, *COUNTED_ERRORS) if tag in found]
    pinned += of_learners("eps_g", "eps_average", *COUNTED_ERRORS)
    pinned += filter(is_observable_tag, found)
    pinned += of_learners("cosine_between", "R_J", "Q", "R")
    return pinned[:_MOST_PINNED]


def _first_page(address: str, folder: Path) -> str:
    cards = [{"plugin": "scalars", "tag": tag} for tag in _pinned_tags(folder)]
    pinned = quote(json.dumps(cards, separators=(",", ":")), safe=":,")
    return f"{address.rstrip('/')}/?pinnedCards={pinned}&smoothing=0#timeseries"
