#!/usr/bin/env bash
# Run the quick tests at both ends of what pyproject.toml allows, extras included.
# PYTHON is an interpreter that has uv. OLDEST and NEWEST are versions of Python for uv to find or
# download, or paths of interpreters. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export UV_SYSTEM_CERTS=1
uv() { "$PYTHON" -m uv --quiet "$@"; }

# quick INTERPRETER RESOLUTION [PYTEST_ARGUMENT...]
quick() {
    uv venv --python "$1" "$work/$2"
    uv pip install --python "$work/$2" --resolution "$2" --editable '.[test]'
    echo "$("$work/$2/bin/python" --version), with the $2 dependencies:"
    "$work/$2/bin/pytest" -q -n 2 --dist loadfile -m "not slow and not service" "${@:3}"
}

quick "${OLDEST:-3.11}" lowest-direct "$@"
quick "${NEWEST:-3.13}" highest "$@"
