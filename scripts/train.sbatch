#!/bin/bash
# One task per GPU: sbatch scripts/train.sbatch experiment=fashion_cnn
# Options before the script's name replace these:
#   sbatch --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 scripts/train.sbatch ...
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=2
#SBATCH --gpus-per-node=2
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

# A requeued job keeps its id, so it finds its folder and continues. On preemption Slurm sends
# SIGTERM: the ranks save while this script waits for them.
trap : TERM
# Some versions of srun don't take the number of CPUs from the job, and give each rank one.
srun --wait=20 --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    "${PYTHON:-.venv/bin/python}" train.py "$@" "hydra.run.dir=logs/slurm/$SLURM_JOB_ID"
status=$?

# SIGUSR1 came ahead of the time limit, and the run has saved.
if [ $status -eq $((128 + $(kill -l USR1))) ]; then
    # Slurm then ends this script, so that the job doesn't count as failed.
    trap - TERM
    scontrol requeue "$SLURM_JOB_ID" && sleep 60
fi
exit $status
