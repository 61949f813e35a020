#!/bin/sh
# Writes tests/release/<commit>/ with the code of that commit. Run it once for each release, as root,
# after `make setup`:
#
#     tests/release/write.sh COMMIT .venv/bin/python [PART...]
#
# The parts are the functions in write.py's PARTS; the default is all. It runs in private mount and
# UTS namespaces with an empty environment, so that nothing of this machine gets into the files.
set -eu
here=$(cd "$(dirname "$0")" && pwd)
if [ "$1" != --inside ]; then
    exec unshare --mount --uts "$0" --inside "$@"
fi
commit=$2 python=$3
shift 3

hostname localhost
mount -t tmpfs -o mode=755 none /srv
mount -t tmpfs -o mode=755 none /opt
mkdir /opt/source /opt/packages /opt/tests
git -C "$here/../.." archive "$commit" | tar -x -C /opt/source
site='import sysconfig; print(sysconfig.get_path("purelib"))'
mount --bind "$("$python" -c "$site")" /opt/packages
mount --bind "$here/.." /opt/tests

# A virtual environment of its own, since hooks run with -I, which ignores PYTHONPATH.
"$python" -m venv --without-pip /opt/resurge
python=/opt/resurge/bin/python
printf '/opt/source\n/opt/packages\n/opt/tests\n/opt/tests/helpers\n' >"$($python -c "$site")/release.pth"
printf '#!%s\nfrom resurge.cli.main import main\nmain()\n' $python >/opt/resurge/bin/resurge
chmod +x /opt/resurge/bin/resurge

cd /srv
exec prlimit --nofile=4096: --nproc=8192: \
    env -i PATH=/opt/resurge/bin:/usr/bin:/bin HOME=/srv GLOO_SOCKET_IFNAME=lo HF_HUB_OFFLINE=1 \
    SLURM_CONF=/srv/no-slurm.conf $python -m release.write "$commit" "$@"
