"""Helpers that know nothing of learning: argument checks, files, seeds, messages and integrals."""
