#!/usr/bin/env bash
# Build one environment each for the real MintPy, bigstream and CARS, with this checkout in it.
#
#   tests/compat/environments.sh [mintpy] [bigstream] [cars]
#
# COMPAT_ENVIRONMENTS says where they go, and PYTHON which interpreter they use. It must have uv.
set -euo pipefail

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
checkout=$(dirname "$(dirname "$here")")
root=${COMPAT_ENVIRONMENTS:-/var/tmp/daskrig-compat}
python=${PYTHON:-$checkout/.venv/bin/python}
testing=(hypothesis pytest pytest-timeout)
export UV_SYSTEM_CERTS=1
uv() { "$python" -m uv --quiet "$@"; }

# The packages on the first line of NAME.txt are installed without their dependencies, which run
# to gigabytes. The other lines are those that the tested code imports.
build() {
    local list=$here/environments/$1.txt place=$root/$1 stamp
    stamp=$({ echo "$checkout $python"; cat "$list" "$here/environments.sh" "$checkout/pyproject.toml"; } | cksum)
    [[ -f $place/built && $(<"$place/built") == "$stamp" ]] && return
    rm -f "$place/built"
    uv venv --clear --python "$python" "$place"
    local install=(uv pip install --python "$place/bin/python")
    tail -n +2 "$list" | "${install[@]}" --editable "$checkout" "${testing[@]}" --requirement -
    head -n 1 "$list" | tr " " "\n" | "${install[@]}" --no-deps --requirement -
    echo "$stamp" >"$place/built"
}

(($#)) || set -- mintpy bigstream cars
for name in "$@"; do
    build "$name"
    echo "$name: $root/$name"
done
