# shellcheck shell=bash
# Sourced by the other scripts: makes .venv, installs the tested versions when they have changed, and activates it.
root="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
if ! cat "$root/requirements.txt" "$root/pyproject.toml" | cmp -s - "$root/.venv/installed"; then
  "${PYTHON:-python3}" -m venv "$root/.venv" || return
  (cd "$root" && .venv/bin/python -m pip install --quiet -r requirements.txt) || return
  cat "$root/requirements.txt" "$root/pyproject.toml" > "$root/.venv/installed"
fi
# shellcheck source=/dev/null
source "$root/.venv/bin/activate"
