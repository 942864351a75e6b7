#!/usr/bin/env bash
# Install and start every test service, as root on a disposable Debian 12 machine.
# Usage: [PYTHON=.venv/bin/python] up.sh [STATE_ROOT]. PYTHON is the one that runs the tests.
set -euo pipefail
here=$(dirname "$0")
venv=$(realpath "$here/../..")/.venv/bin/python
[[ -n ${PYTHON:-} || ! -x $venv ]] || export PYTHON=$venv
for script in slurm-up strict-up torque-wrappers-up sge-up htcondor-up htcondor-python ssh-up netns-up gateway-up; do
    "$here/$script.sh" "$@"
done
