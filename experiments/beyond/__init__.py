"""Committees, task switches, whole-weight rules and real inputs."""
