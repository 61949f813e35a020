"""The lease, commits, the run record and claims, on file systems whose clients cache."""

import shutil
import subprocess

import pytest
from lab import image
from support import CHECKOUT

pytestmark = pytest.mark.lab

# Makes a disk of the layers, and boots it with the qemu and the kernel that are on it.
_BOOT = """
mkdir upper work root
mount -t overlay -o lowerdir=$0,upperdir=upper,workdir=work overlay root
rm -r root/opt/train/lib/*/site-packages/torch
mke2fs -q -t ext4 -d root disk 3G
mount --mkdir --bind . root/host; mount --rbind /dev root/dev; mount -t proc proc root/proc
exec chroot root qemu-system-x86_64 -accel tcg -cpu max -m 1G -nic none -display none -no-reboot \
    -serial stdio -drive file=/host/disk,format=raw,if=virtio,cache=unsafe \
    -kernel /vmlinuz -initrd /initrd.img \
    -append 'root=/dev/vda rw console=ttyS0 quiet panic=-1 init=/checkout/tests/lab/nfs-init'
"""


def copy_tests(folder):
    shutil.copytree(CHECKOUT / "tests", folder / "tests", symlinks=True)
    shutil.copy(CHECKOUT / "pyproject.toml", folder)


def test_a_lost_lease_holds_on_fuse_which_caches_even_more_than_nfs(boot):
    lab = boot()
    copy_tests(lab.scratch)
    lab.login.run("mkdir /second; bindfs -o entry_timeout=30,negative_timeout=30 /export /second")
    tests = "python -m pytest -p no:cacheprovider tests/lab/two_clients.py -k lease"
    lab.login.run(f"cd /scratch; CLIENTS='/shared/alice /second/alice' {tests}", "alice")


def test_the_storage_tests_pass_on_kernel_nfs_with_root_squash(software, tmp_path):
    copy_tests(tmp_path / "files/checkout")
    layers = tmp_path / "files", software, image.environments(), image.virtual_machine()
    isolated = "unshare", "--mount", "--net", "--pid", "--kill-child"
    console = subprocess.check_output(
        [*isolated, "sh", "-ec", _BOOT, ":".join(map(str, layers))],
        stdin=subprocess.DEVNULL,
        text=True,
        timeout=1800,
    )
    (tmp_path / "disk").unlink()
    print(console)
    assert "root is squashed" in console
    assert "all tests passed" in console
