#!/bin/sh
# Submit from this directory:  resurge sbatch train.sbatch [train.py's options]
#SBATCH --job-name=sums
#SBATCH --nodes=2 --ntasks-per-node=1 --gpus-per-node=2 --cpus-per-task=2 --mem=4G
#SBATCH --time=30

srun resurge run train.py "$@"
