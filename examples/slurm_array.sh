#!/bin/bash
# One job in 16 slices, with no Redis and no worker to keep alive:
#   BATCHMILL_LEDGER=postgresql://mill@db/mill sbatch examples/slurm_array.sh /data/corpus
# A slice that is pre-empted is queued again, and goes on where it was.
#SBATCH --array=0-15
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --requeue
set -eu
rows=${ROWS_PER_SLICE:-1000000}
start=$((SLURM_ARRAY_TASK_ID * rows))
exec batchmill run t5-encode --start "$start" --end "$((start + rows))" --save-dir "$@"
