"""TensorBoard on this machine, opened on the main charts."""

import json
import logging
import time
from pathlib import Path
from urllib.parse import quote

from .._support import arguments
from ..results.charts import GAP, MAIN_VARIABLES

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


def serve(folder: Path, port: int | None) -> None:
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder}; `torchonline demo` makes some runs.")
    if port is not None:
        arguments.number("--port", port, 0, 65535)
    print(f"TensorBoard is at {_first_page(_launch(folder, port))} (Ctrl-C stops it)", flush=True)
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


def _first_page(address: str) -> str:
    cards = [{"plugin": "scalars", "tag": tag} for tag in (*MAIN_VARIABLES, f"{GAP}/eps_g")]
    pinned = quote(json.dumps(cards, separators=(",", ":")), safe=":,")
    return f"{address.rstrip('/')}/?pinnedCards={pinned}&smoothing=0#timeseries"
