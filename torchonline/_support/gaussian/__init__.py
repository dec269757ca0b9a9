"""Gaussian integration. Nothing here knows of the rest of the package."""
