"""The forward pass on a batch, and the check that keeps it exact."""
