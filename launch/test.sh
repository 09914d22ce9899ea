#!/usr/bin/env bash
# Installs, then runs the linters and pytest. Arguments go to pytest: -m "not slow" is the quick subset.
set -euo pipefail
source "$(dirname "$0")/install.sh"
cd "$root"
ruff check .
ruff format --check .
mypy
if command -v shellcheck > /dev/null; then
  shellcheck --external-sources --source-path=SCRIPTDIR launch/*.sh launch/*.sbatch .ci/run \
    launch/experiments/*.sh launch/experiments/*/run.sh
else
  echo "shellcheck is not installed, so the shell scripts are not linted"
fi
pytest -q --numprocesses 2 --dist worksteal "$@"
