"""Engines advance the replicas. They know nothing of logging or theory."""
