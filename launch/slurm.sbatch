#!/bin/bash
# Trains on several GPU nodes, one process a GPU. Submit it from the clone, with its Python active:
#
#     sbatch launch/slurm.sbatch --config=configs/sokoban.py:qwen2.5-7b --workdir=/shared/runs/7b
#
# Every node must see --workdir. Submitting it again resumes the run.
#SBATCH --job-name=ragen-jax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=24:00:00
# Leaves ten minutes to finish the step and save.
#SBATCH --signal=TERM@600
set -euo pipefail

exec srun --kill-on-bad-exit python launch/train.py --distributed "$@"
