"""An overview on the axes of the one before looks as it would on new ones."""

import io

import matplotlib
from sweep_cases import build

from torchonline.results import picture
from torchonline.results.picture import overview


def pixels(figure):
    figure.savefig(content := io.BytesIO(), format="raw", dpi=50)
    return content.getvalue()


def test_nothing_of_an_earlier_picture_shows():
    earlier, result = build(3.0, fluctuations=True).fit(9), build(theory=None).fit(1, times=4)
    pixels(kept := overview(earlier.simulation, earlier.theory))
    assert overview(result.simulation, None) is kept
    again = pixels(kept)
    del picture._kept.made_for
    assert (new := overview(result.simulation, None)) is not kept and pixels(new) == again


def test_changed_settings_get_new_axes():
    before = picture._empty_panels(2)
    with matplotlib.rc_context({"axes.facecolor": "red"}):
        assert picture._empty_panels(2).axes[0].get_facecolor() == (1, 0, 0, 1)
    assert picture._empty_panels(2).axes[0].get_facecolor() == before.axes[0].get_facecolor()
