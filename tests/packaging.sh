#!/usr/bin/env bash
# Install daskrig as users do, outside the checkout, and run the demo each way.
# PYTHON is an interpreter that has uv.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export UV_SYSTEM_CERTS=1 XDG_STATE_HOME=$work/state
uv() { "$PYTHON" -m uv --quiet "$@"; }

# demo NAME REQUIREMENT
demo() {
    echo "The demo, from $1:"
    uv venv --python "$PYTHON" "$work/$1"
    uv pip install --python "$work/$1" "$2"
    mkdir "$work/$1/a run"
    cp "$checkout/examples/galaxies.py" "$work/$1/a run"
    (cd "$work/$1/a run" && ../bin/python galaxies.py && test -s galaxies.png -a -s report.html)
    "$work/$1/bin/daskrig" script janelia | grep -q '^#BSUB'
}

uv build --python "$PYTHON" --out-dir "$work/dist" "$checkout" # the wheel is built from the sdist
demo wheel "$(echo "$work"/dist/*.whl)[demo]"
demo git "daskrig[demo] @ git+file://$checkout"
