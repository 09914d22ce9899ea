"""A run's folder: its log, its checkpoints and its export."""
