"""Sampling from an engine: on its ranks, or on a server."""
