"""Utsumi, Miyoshi and Okada: learning from ensemble teachers."""
