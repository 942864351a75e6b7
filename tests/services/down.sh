#!/usr/bin/env bash
# Stop whatever up.sh started, and its jobs. Usage: down.sh [STATE_ROOT]
status=0
for service in gateway ssh htcondor sge strict slurm; do
    "$(dirname "$0")/$service-down.sh" "$@" || status=1
done
exit $status
