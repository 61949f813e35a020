"""Simulates a full disk, at the system calls."""

import errno
import os
from pathlib import Path

from ckpt.storage import save_interval


class SimulatedDisk:
    """Makes fsync fail while `is_full` is set, and fixes the delay before a retry."""

    is_full = False

    def __init__(self, patch, seconds_until_retry=0):
        self._fsync = os.fsync
        patch.setattr(os, "fsync", self.fsync)
        patch.setattr(save_interval, "seconds_until_retry", lambda failures: seconds_until_retry)

    def fsync(self, descriptor):
        if self.is_full:
            raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))
        self._fsync(descriptor)


def fill_the_disk_for_folders(patch):
    """Return a full disk on which mkdir fails too."""
    disk, mkdir = SimulatedDisk(patch), Path.mkdir

    def make_folder(path, *arguments, **options):
        if disk.is_full and not path.exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        mkdir(path, *arguments, **options)

    patch.setattr(Path, "mkdir", make_folder)  # Python 3.10's does not look os.mkdir up again
    disk.is_full = True
    return disk
