#!/usr/bin/env bash
# sbatch docs/slurm.sbatch RECIPE data.train=SHARDS run_dir=RUN
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=12
#SBATCH --mem=0
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# --mem=0 asks for all of each node's memory, since a cluster's default seldom holds the batches.

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# Jobs that share a node get different ports, all below those that Linux hands out itself.
export MASTER_ADDR MASTER_PORT=${MASTER_PORT:-$((10000 + SLURM_JOB_ID % 20000))}

# If the ranks cannot reach each other, name the network interface that joins the nodes.
# export GLOO_SOCKET_IFNAME=ib0 NCCL_SOCKET_IFNAME=ib0

# One task for each GPU, with no launcher in between to swallow the signal.
# Caches go on each node's own disk, whose path only that node knows. A shared home is too slow.
srun --kill-on-bad-exit=1 --cpu-bind=none bash -c '
  export RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS
  export LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=$((SLURM_NTASKS / SLURM_NNODES))
  export VLP_CACHE=${VLP_CACHE:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/vlp-$UID}
  export TRITON_CACHE_DIR=${TRITON_CACHE_DIR:-$VLP_CACHE/triton}
  exec vlp train "$@"' vlp "$@" &
step=$!

# Five minutes before the limit SLURM warns this script, and srun passes that on to every rank.
trap 'warned=1; kill -USR1 "$step"' USR1
wait "$step"
code=$?
if [ -n "${warned:-}" ]; then
  wait "$step" # the signal cut the first wait short
  code=$?
fi

# 75 means that the run saved and is unfinished.
if [ "$code" -eq 75 ] || { [ -n "${warned:-}" ] && [ "$code" -ne 0 ]; }; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
