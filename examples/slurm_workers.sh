#!/bin/bash
# Lend some nodes to whatever is enqueued, and give them back when it is done:
#   BATCHMILL_LEDGER=... BATCHMILL_BROKER=... sbatch examples/slurm_workers.sh
#SBATCH --array=0-3
#SBATCH --gpus=4
#SBATCH --cpus-per-task=32
#SBATCH --requeue
set -eu
export BATCHMILL_EXIT_WHEN_IDLE=${BATCHMILL_EXIT_WHEN_IDLE:-60}
exec celery -A batchmill.worker worker -Q gpu -n "slurm-$SLURM_JOB_ID@%h"
