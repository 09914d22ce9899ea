#!/usr/bin/env bash
# Installs, then runs ruff, mypy and pytest. Arguments go to pytest: -m "not slow" is the quick subset.
set -euo pipefail
source "$(dirname "$0")/install.sh"
cd "$root"
ruff check .
ruff format --check .
mypy
pytest -q "$@"
