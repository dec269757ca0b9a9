"""The manual's examples run, and its named models can be stated. `make docs` checks its links."""

import re
import sys
import types
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import torchonline as to

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODELS = ROOT / "docs" / "models.md"


def examples(page):
    """Each block of code, with the text block right after it, which shows what it prints."""
    pattern = r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?"
    return re.findall(pattern, page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)")


def says_the_same(printed, shown):
    """Another machine may round a decimal's last digit the other way. All else must be equal."""
    ours, theirs = (NUMBER.split(" ".join(text.split())) for text in (printed, shown))
    return ours[::2] == theirs[::2] and all(
        abs(Decimal(a) - Decimal(b)) <= ("." in b) * Decimal(10) ** Decimal(b).as_tuple().exponent
        for a, b in zip(ours[1::2], theirs[1::2], strict=True)
    )


def test_printed_numbers_count():
    assert says_the_same("gap 1.8 of\n 3", "gap 1.7 of 3")
    for other in (
        "gap 1.9 of 3",
        "gap -1.7 of 3",
        "gap 1.7 of 4",
        "gap 1.7e-03 of 3",
        "gap 1.7 of",
    ):
        assert not says_the_same(other, "gap 1.7 of 3")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_the_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module = types.ModuleType("manual")
    monkeypatch.setitem(sys.modules, "manual", module)
    for code, shown in examples(page):
        exec(compile(code, str(page), "exec"), vars(module))
        printed = capsys.readouterr().out
        assert not shown or says_the_same(printed, shown), printed
    plt.close("all")


def test_each_named_model_can_be_stated():
    text = MODELS.read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.*?) \| (`.*`) \| (?:yes|no) \|$", text, re.MULTILINE)
    assert len(rows) == text.count("| yes |") + text.count("| no |") > 0
    setting = [code for code, _ in examples(MODELS) if ".fit(" not in code]
    for model, lines in rows:
        names = {}
        exec(compile("\n".join(setting + re.findall("`(.*?)`", lines)), model, "exec"), names)
        to.Trainer(names["student"], names["teacher"], names["rule"], **names["options"])
