"""`curves.png`, the picture in the folder of a run or a sweep."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._support.files import write_atomically
from .._support.messages import warn
from . import own_files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 110  # `own_files` knows the picture by it
_QUICKLY = {"compress_level": 3}


def write_picture(
    folder: Path, draw: Callable[[], "Figure"], show: Callable[[bytes], None], **options: Any
) -> None:
    """Save `draw()` as a PNG, and pass its bytes to `show`. `options` are those of `savefig`.

    The training is done by now, so a failure here is only a warning.
    """
    path, png = folder / "curves.png", io.BytesIO()
    try:
        import matplotlib

        with matplotlib.rc_context({"text.usetex": False}):  # LaTeX may not be installed
            draw().savefig(png, format="png", dpi=_DPI, pil_kwargs=_QUICKLY, **options)
        show(png.getvalue())
        if own_files.may_write(path, own_files.PICTURE):
            write_atomically(path, png.getbuffer())
            return
        cause, fix = "it is a file of yours", "Rename that file."
    except Exception as error:  # the user's Matplotlib settings can make it fail in many ways
        with suppress(OSError):  # an earlier fit's picture would pass for this one's
            own_files.delete(path, own_files.PICTURE)
        cause = f"{type(error).__name__}: {error}"
        fix = "If Matplotlib is the cause, check MPLBACKEND and your matplotlibrc."
    warn(f"Could not draw {path} ({cause}). The result is complete and saved. {fix}")
