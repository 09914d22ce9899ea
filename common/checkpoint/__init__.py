"""Saving an engine, restoring it, and exporting its model."""
