"""The sets that recipes train on: encoded, cached, and split for evaluation."""
