#!/usr/bin/env bash
# Give HTCondor's user a Python with this checkout's code. Usage: [PYTHON=...] htcondor-python.sh [STATE_ROOT]
# STATE_ROOT/htcondor/bin/user-python then runs it as that user. PYTHON is the one that runs the tests.
set -euo pipefail
source "$(dirname "$0")/common.sh"
DIR=$ROOT/htcondor
CHECKOUT=$(realpath "$(dirname "$0")/../..")
PYTHON=${PYTHON:-python3}
as_user=(setpriv --reuid rigcondor --regid rigcondor --clear-groups)
purelib='import sysconfig; print(sysconfig.get_path("purelib"))'
dask_folder='import distributed, pathlib; print(pathlib.Path(distributed.__file__).parents[1])'
abi='import sysconfig; print(sysconfig.get_config_var("SOABI"))'

# The tests' own interpreter may be in root's home, so start from the system's.
apt_need python3 python3-venv
/usr/bin/python3 -m venv --clear --without-pip "$DIR/venv"
own=$("$DIR/venv/bin/python" -c "$purelib")
theirs=$("$PYTHON" -c "$dask_folder")
if [[ $("$PYTHON" -c "$abi") == $(/usr/bin/python3 -c "$abi") ]]; then
    # Borrow the tests' packages. What the user can't reach is copied.
    "${as_user[@]}" test -r "$theirs" || { cp -a "$theirs" "$DIR/venv/packages"; theirs=$DIR/venv/packages; }
    source=$CHECKOUT/src
    "${as_user[@]}" test -r "$source" || { cp -a "$source" "$DIR/venv/src"; source=$DIR/venv/src; }
    printf '%s\n' "$source" "$theirs" >"$own/borrowed.pth"
else
    "$DIR/venv/bin/python" -m ensurepip >/dev/null
    "$DIR/venv/bin/python" -m pip install -q "${CHECKOUT}[demo,zarr,geotiff]"
fi
install /dev/stdin "$DIR/bin/user-python" <<<"#!/bin/sh
HOME=$DIR/local exec ${as_user[*]} $DIR/venv/bin/python \"\$@\""
(cd / && "$DIR/bin/user-python" -c 'import daskrig, distributed')
echo "HTCondor's user has a Python: $DIR/bin/user-python"
