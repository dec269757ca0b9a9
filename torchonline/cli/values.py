"""Values on the command line: Python literals, or else text. Nothing is evaluated as code."""

import ast
import inspect
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

# A string in quotes, or any one character. An apostrophe within a word opens no string.
_TOKEN = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1)[^\\])*\1|.""", re.DOTALL)


def keys_and_values(words: Iterable[str]) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """The words `key=value`: those with one value, and those with commas, which make a grid."""
    fixed: dict[str, Any] = {}
    grid: dict[str, list[Any]] = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not (equals and key.isidentifier()):
            raise ValueError(f"expected key=value or key=a,b,c without spaces, got {word!r}.")
        if key in fixed or key in grid:
            raise ValueError(f"{key} is given twice; for a sweep write {key}=a,b.")
        values, has_comma = parse_values(key, text)
        if has_comma:
            grid[key] = values
        else:
            fixed[key] = values[0]
    return fixed, grid


def refuse_text_for_flags(function: Callable[..., Any], values: Mapping[str, list[Any]]) -> None:
    """Refuse `false` or `no` for an argument whose default is True or False, as text is true."""
    for key, parameter in inspect.signature(function).parameters.items():
        for value in values.get(key, ()) if isinstance(parameter.default, bool) else ():
            if str(value).lower() in ("false", "no", "off") and value is not False:
                raise ValueError(f"{key}={value} is text, which counts as true; write {key}=False.")


def parse_values(name: str, text: str) -> tuple[list[Any], bool]:
    """The values between the commas outside brackets and quotes, and whether there is any such."""
    pieces, depth = [""], 0
    for token in (match[0] for match in _TOKEN.finditer(text)):
        depth += (token in "([{") - (token in ")]}")
        if token == "," and depth <= 0:
            pieces.append("")
        else:
            pieces[-1] += token
    has_comma = len(pieces) > 1
    pieces = [piece.strip() for piece in pieces]
    if has_comma and not pieces[-1]:
        pieces.pop()
    if not all(pieces):  # as from a shell variable that is not set
        raise ValueError(f"{name} lacks a value in {text!r}.")
    return [_literal_or_text(piece) for piece in pieces], has_comma


def _literal_or_text(text: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # of Python's parser, about text like 1if
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return text
