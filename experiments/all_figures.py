"""Draw every result figure of both papers, or with --extras the others."""

import importlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from experiments.figure import flags, make, name_of

PAPERS = (
    *(f"utsumi.fig{number}" for number in range(2, 9)),
    *(f"hara.fig{number}" for number in range(2, 8)),
)
EXTRAS = (
    "rules.long_time_laws",
    "rules.linear_reversal",
    "beyond.committee",
    "beyond.two_layers",
    "beyond.forgetting",
    "beyond.perturbation",
    "beyond.power_law",
    "beyond.digits",
    "beyond.digit_classes",
    "beyond.overfitting",
    "beyond.spike",
    "beyond.xor",
    "beyond.moving_teacher",
    "beyond.vote",
    "beyond.mutual",
    "beyond.tracking",
    "beyond.phase_diagram",
    "beyond.batch_size",
    "beyond.escape",
    "beyond.best_learning",
    "beyond.best_perturbation",
    "beyond.spread",
    "beyond.baseline",
    "beyond.adaptive_rate",
    "beyond.two_spikes",
    "beyond.episodes",
    "beyond.threshold",
    "beyond.softmax",
    "beyond.perturbed_layers",
    "beyond.staircase",
)


def copy_compactly(source: Path, target: Path) -> None:
    """A palette PNG, which is about a third of the size."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with Image.open(source) as picture:
        picture.convert("RGB").quantize(128, Image.Quantize.MAXCOVERAGE).save(target, optimize=True)


def main(argv: Sequence[str] | None = None) -> None:
    parser = flags(__doc__)
    parser.add_argument("--extras", action="store_true", help="the figures beyond the papers")
    parser.add_argument("--pictures", type=Path, help="also collect compact PNGs in this folder")
    options = parser.parse_args(argv)
    for script in EXTRAS if options.extras else PAPERS:
        draw = importlib.import_module(f"experiments.{script}").draw
        folder = make(draw, options.log_dir, options.device)
        if options.pictures is not None:
            copy_compactly(folder / "figure.png", options.pictures / f"{name_of(draw)}.png")


if __name__ == "__main__":
    main()
