"""Hara, Katahira and Okada: node perturbation with a noisy baseline."""
