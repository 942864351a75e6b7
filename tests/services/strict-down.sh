#!/usr/bin/env bash
# Stop the Slurm that strict-up.sh started, and its jobs. Usage: strict-down.sh [STATE_ROOT]
SLURM_NAME=strict exec "$(dirname "$0")/slurm-down.sh" "$@"
