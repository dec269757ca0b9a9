"""Gaussian integrals. Nothing here knows of rules or models."""
