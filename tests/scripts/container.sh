#!/bin/sh
# container.sh TOP DATA MOUNT COMMAND...
# Runs COMMAND as Pyxis does: in a user and a mount namespace, with no process in between. It sees
# neither Slurm's commands nor anything in TOP, where munge's socket and the working directory lie.
# DATA, its shared storage, stays. The working directory is mounted at MOUNT, unless that is "none".
set -eu
[ "${IN_CONTAINER:-}" ] || IN_CONTAINER=1 exec unshare --map-root-user --mount "$0" "$@"
top=$1 data=$2 mount=$3
shift 3

for name in sbatch scancel scontrol sinfo squeue srun; do
    mount -n --bind /dev/null "$(command -v $name)"
done
mount -n -t tmpfs tmpfs "$top"
if [ "$mount" = none ]; then
    cd "$top"
    ln -s "$data"/train.py "$data"/finish "$data"/checkpoints .
else
    mkdir -p "$mount"
    mount -n --no-canonicalize --bind . "$mount"
    cd "$mount"
fi
export RESURGE_CONFIG="$data/resurge.yaml"
exec "$@"
