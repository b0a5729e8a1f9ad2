#!/usr/bin/env bash
# Starts Ray on a Slurm allocation, and runs one REG command on it. From a folder that every node mounts:
#   sbatch cluster/train.sbatch train gpu --out runs/mine data.train=chats workers=8
# Slurm stops Ray when the command ends. A requeued job resumes from its checkpoints.
#SBATCH --job-name=reg
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=32
#SBATCH --gpus-per-node=4
#SBATCH --mem=0
#SBATCH --requeue
set -euo pipefail

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
port=$((20000 + SLURM_JOB_ID % 10000))
export RAY_ADDRESS="$head:$port" RAY_USAGE_STATS_ENABLED=0 RAY_AUTH_MODE=token
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN

# With this file in its home, Ray does not ask cloud metadata addresses who hosts it.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml

start=(ray start --block --num-cpus="$SLURM_CPUS_PER_TASK")
srun --nodes=1 --ntasks=1 --nodelist="$head" "${start[@]}" --head --port="$port" --include-dashboard=false &
timeout 300 bash -c 'until ray health-check --address "$RAY_ADDRESS" 2>/dev/null; do sleep 2; done'
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  srun --nodes="$others" --ntasks="$others" --exclude="$head" "${start[@]}" --address="$RAY_ADDRESS" &
fi

reg "$@"
