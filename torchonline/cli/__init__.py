"""The `torchonline` command."""

import argparse
import logging
import shlex
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from .._support import arguments
from .._support.version import __version__
from .demo import run_demo

_POINTS_KEPT = 100_000  # TensorBoard's default of 1,000 thins long curves, and 0 shows none


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchonline", description="On-line learning in PyTorch.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run both papers' headline experiments")
    demo.add_argument("--log-dir", default="runs", type=Path, help="where to write (default: runs)")
    demo.add_argument("--device", default="cpu", help="cpu (the default) or cuda")
    board = commands.add_parser("board", help="serve TensorBoard on this machine only")
    board.add_argument("dir", nargs="?", default="runs", type=Path, help="default: runs")
    board.add_argument("--port", type=int, help="default: the first free one from 6006")
    given = parser.parse_args(argv)
    try:
        if given.command == "demo":
            device = arguments.device(given.device)
            arguments.choice("--device", device.type, ["cpu", "cuda"])
            run_demo(given.log_dir, device)
            program = (
                shlex.quote(sys.argv[0]) if Path(sys.argv[0]).stem == parser.prog else parser.prog
            )
            print(f"\nTo look: {program} board {shlex.quote(str(given.log_dir))}")
            print("Each run's folder also has curves.png, and result.nc for torchonline.load.")
        else:
            _serve(given.dir.expanduser(), given.port)
    except (ValueError, OSError, MemoryError) as error:
        print(f"torchonline: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _serve(folder: Path, port: int | None) -> None:
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder}; `torchonline demo` makes some runs.")
    if port is not None:
        arguments.number("--port", port, 0, 65535)
    from tensorboard import program

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    board = program.TensorBoard()
    flags = [f"--logdir={folder.resolve()}", "--host=127.0.0.1"]
    flags += [f"--samples_per_plugin=scalars={_POINTS_KEPT}"]
    # The fast loader is a second process, which would outlive a killed server.
    flags += ["--load_fast=false", *([] if port is None else [f"--port={port}"])]
    board.configure(["tensorboard", *flags])
    try:
        address = board.launch().rstrip("/")
    except program.TensorBoardServerException as error:
        raise OSError(error.msg) from error
    print(f"TensorBoard is at {address}/?smoothing=0#timeseries (Ctrl-C stops it)", flush=True)
    threading.Event().wait()
