#!/bin/bash
# Train on two nodes under Slurm, through any number of time limits. The arguments go to `gaussiantoken train`:
#   sbatch --time 4:00:00 examples/train.sbatch --config imagenet --data imagenet --out runs/a
#SBATCH --nodes=2 --ntasks-per-node=4 --gpus-per-node=4 --cpus-per-task=12
#SBATCH --requeue --open-mode=append --signal=B:USR1@300

# `--requeue` covers preemption and node failure, but not the time limit. Five minutes before that, the ranks get
# SIGTERM and save a checkpoint, and the job requeues itself.
save_and_requeue() {
    scancel --signal=TERM "$SLURM_JOB_ID"
    wait
    exec scontrol requeue "$SLURM_JOB_ID"
}
trap save_and_requeue USR1

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-29500} WORLD_SIZE=$SLURM_NTASKS
# In the background, because bash runs a trap only between commands. srun may not inherit --cpus-per-task.
srun --kill-on-bad-exit --cpus-per-task="$SLURM_CPUS_PER_TASK" \
    bash -c 'RANK=$SLURM_PROCID LOCAL_RANK=$SLURM_LOCALID exec gaussiantoken train "$@"' gaussiantoken "$@" &
wait $!
