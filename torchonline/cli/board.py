"""TensorBoard on this machine, opened on a tab that sets each simulation on its theory."""

import logging
import time
from pathlib import Path

from .._support import arguments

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
    address = f"{_launch(folder, port)}?smoothing=0"  # smoothing would shift the other tabs' curves
    print(f"TensorBoard is at {address} (Ctrl-C stops it)", flush=True)
    while True:  # on Windows Ctrl-C interrupts a sleep, but not a wait for a lock
        time.sleep(3600)


def _launch(folder: Path, port: int | None) -> str:
    from tensorboard import program

    from .board_tab import BoardTab

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    try:
        from tensorboard.default import get_plugins

        board = program.TensorBoard([BoardTab, *get_plugins()])  # it opens on the first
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
