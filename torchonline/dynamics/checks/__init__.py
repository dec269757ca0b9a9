"""Tries a rule on a small batch before anything runs: is it pure, and what does it need?"""

from .inspection import check, is_unchanged

__all__ = ["check", "is_unchanged"]
