"""Training methods, one file each."""

import common  # noqa: F401 (it keeps released import paths working, here too)
