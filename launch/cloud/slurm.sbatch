#!/usr/bin/env bash
# Trains a drafter under Slurm. Unverified on a real cluster. From the repository's root, with
# '.[cuda]' installed and WORK on a file system that the nodes share:
#
#     PROMPTS=prompts.jsonl WORK=runs/qwen3 sbatch launch/cloud/slurm.sbatch
#
# Five minutes before the time limit the trainer is told to save. Submit it again to resume. A
# requeued job resumes by itself, and appends to its log.
#SBATCH --job-name=specjax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=32
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export TARGET=${TARGET:-Qwen/Qwen3-8B} TRAIN_FLAGS=${TRAIN_FLAGS:---flagfile=qwen3_8b_budget16}
HEAD=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export HEAD
# One task a node, which drives all of its GPUs: each is told its place, and none asks Slurm.
srun bash -c 'exec bash launch/cloud/train.sh "$HEAD" "$SLURM_NTASKS" "$SLURM_PROCID"'
