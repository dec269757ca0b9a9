"""`curves.png`, the picture in the folder of a run or a sweep."""

import io
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._support.files import write_atomically
from .._support.messages import warn

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DPI = 110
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
        write_atomically(path, png.getbuffer())
        show(png.getvalue())
    except Exception as error:  # the user's Matplotlib settings can make it fail in many ways
        with suppress(OSError):
            path.unlink()  # an earlier fit's picture would pass for this one's
        warn(
            f"Could not draw {path} ({type(error).__name__}: {error}). The result is complete and "
            "saved. If Matplotlib is the cause, check MPLBACKEND and your matplotlibrc."
        )
