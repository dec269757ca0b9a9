"""Tries a rule on a small batch before anything runs: is it pure, and what does it need?"""

from .checked_rule import CheckedRule
from .inspection import check

__all__ = ["CheckedRule", "check"]
