#!/usr/bin/env bash
#SBATCH --time=24:00:00
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=1
#SBATCH --mem=4096M
#SBATCH --output=driver-1.log
#SBATCH --open-mode=append

export DASKRIG_JOB_STARTED=$(date +%s)
daskrig_job=driver-1
daskrig_run=/home/ada/runs/20261229-134356-741c
if [ -d "$daskrig_run/jobs" ]; then
    exec >>"$daskrig_run/jobs/$daskrig_job.log" 2>&1
    [ -e "$daskrig_run/private/command.sh" ] || { echo "The run is over."; exit 0; }
else
    echo "daskrig: $HOSTNAME can't see the run folder, $daskrig_run" >&2
fi
trap 'echo "daskrig: the job script ended with exit code $?" >&2' EXIT
shopt -s execfail
export PATH HOME=${HOME:-~}
cd /home/ada 2>/dev/null
exec /opt/envs/geo/bin/python -P -m daskrig._cli.submit.driver /home/ada/runs/20261229-134356-741c 1
