#!/usr/bin/env bash
# Start a second Slurm, with the habits of a production site. Usage: strict-up.sh [STATE_ROOT]
# It books whole cores of two threads, has four pretend GPUs and the resource `lscratch`, kills a
# job that passes its memory, and queues a job that passes its partition's limits.
set -euo pipefail
source "$(dirname "$0")/common.sh"
DIR=$ROOT/strict
mkdir -p "$DIR"
for number in 0 1 2 3; do  # A GPU must be a character device. These behave as /dev/null.
    [[ -c $DIR/gpu$number ]] || mknod "$DIR/gpu$number" c 1 3
done
cat >"$DIR/gres.conf" <<CONF
Name=gpu File=$DIR/gpu[0-3]
Name=lscratch Count=100 Flags=CountOnly
CONF
export SLURM_NAME=strict SLURM_ACCOUNTING=0 SLURM_BASE_PORT=6917
export SLURM_SITE="GresTypes=gpu,lscratch
SelectTypeParameters=CR_Core_Memory
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherParams=OverMemoryKill
JobAcctGatherFrequency=task=1
NodeName=$HOST NodeAddr=127.0.0.1 Sockets=1 CoresPerSocket=8 ThreadsPerCore=2 RealMemory=65536 \
Gres=gpu:4,lscratch:100"
exec "$(dirname "$0")/slurm-up.sh" "$ROOT"
