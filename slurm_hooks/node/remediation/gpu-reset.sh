#!/bin/sh
# gpu-reset.sh GPU NVIDIA_SMI ARGUMENTS...: runs nvidia-smi's reset while nothing holds the GPU.
# The driver refuses a reset under DCGM or persistence mode. Both are restored however this ends.
gpu=$1 smi=$2 stopped='' was_persistent=''
shift

restore() {
    # The services come first, since a GPU that is still faulty can block nvidia-smi.
    [ -z "$stopped" ] || systemctl start --no-block $stopped
    [ -z "$was_persistent" ] || "$smi" --id="$gpu" --persistence-mode=1 >/dev/null
}
trap restore EXIT
trap 'exit 143' TERM

for unit in nvidia-dcgm-exporter dcgm-exporter nvidia-dcgm dcgm; do
    if systemctl is-active --quiet "$unit" 2>/dev/null; then
        stopped="$unit $stopped"
        systemctl stop "$unit"
    fi
done
# A GPU that needs a reset may not answer the query, and persistence mode is the usual setting.
if [ "$("$smi" --id="$gpu" --query-gpu=persistence_mode --format=csv,noheader)" != Disabled ]; then
    was_persistent=1
    "$smi" --id="$gpu" --persistence-mode=0 >/dev/null
fi
"$@" &  # in the background, or a reset that hangs would keep the traps from running
wait $!
