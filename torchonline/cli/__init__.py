"""The `torchonline` command."""

import argparse
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .._support import arguments
from .._support.version import __version__
from .board import serve
from .demo import run_demo
from .run import run_function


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
    _add_run_arguments(commands.add_parser("run", help="fit or sweep a function's trainer"))
    given, rest = parser.parse_known_args(argv)  # keys may follow the options, too
    if unknown := [word for word in rest if given.command != "run" or word.startswith("-")]:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    try:
        if given.command == "run":
            return run_function(
                given.target,
                given.keys + rest,
                t_max=given.t_max,
                times=given.times,
                seed=given.seed,
                log_dir=given.log_dir,
                resume=given.resume,
            )
        if given.command == "demo":
            device = arguments.device(given.device)
            arguments.choice("--device", device.type, ["cpu", "cuda"])
            run_demo(given.log_dir, device)
            program = sys.argv[0] if Path(sys.argv[0]).stem == parser.prog else parser.prog
            print(f"\nTo look: {_quoted(program)} board {_quoted(str(given.log_dir))}")
            print("Each run's folder also has curves.png, and result.nc for torchonline.load.")
        else:
            serve(given.dir.expanduser(), given.port)
    except (ValueError, OSError, MemoryError) as error:
        print(f"torchonline: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _add_run_arguments(run: argparse.ArgumentParser) -> None:
    add = run.add_argument
    add("target", metavar="FILE:FUNCTION", help="a function that returns a Trainer")
    add(
        "keys",
        nargs="*",
        default=[],
        metavar="key=value",
        help="its arguments; key=a,b makes a sweep",
    )
    add("--t-max", required=True, type=float, metavar="T", help="the time to train until")
    add("--times", default="201", help="how many to record (default: 201), or a list like 1,2,5")
    add("--seed", default=0, type=int, help="seeds the global generators (default: 0)")
    add("--log-dir", help="where to write (default: runs/FILE-FUNCTION)")
    add("--resume", action="store_true", help="go on from what that folder holds")


def _quoted(word: str) -> str:
    """Quote a word for the shell. Windows knows only double quotes, which no path there has."""
    if sys.platform != "win32":
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w.:/\\-]+", word) else f'"{word}"'
