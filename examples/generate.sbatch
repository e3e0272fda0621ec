#!/bin/bash
#SBATCH --job-name=rankwise
#SBATCH --nodes=3
#SBATCH --ntasks-per-node=1
# Usage: sbatch --gpus-per-node=1 generate.sbatch --model MODEL --input requests.jsonl --output results.jsonl
exec rankwise generate -n "$SLURM_NTASKS" "$@"
