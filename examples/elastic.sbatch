#!/bin/sh
# Submit from this directory:  resurge sbatch elastic.sbatch [elastic.py's options]
#SBATCH --job-name=elastic
#SBATCH --nodes=3 --ntasks-per-node=1 --gpus-per-node=1 --cpus-per-task=2 --mem=4G
#SBATCH --time=30
# Without --no-kill, here and for srun, Slurm ends the job when it notices a dead node.
#SBATCH --no-kill

srun --no-kill --kill-on-bad-exit=0 resurge run --nnodes=1:3 elastic.py "$@"
