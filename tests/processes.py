"""Looking at processes, any of which may end between two looks."""

from contextlib import suppress

import psutil


def those(processes, look):
    """The living ones for which `look` is true."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE and look(process):
                found.append(process)
    return found


def living(processes):
    return those(processes, lambda _: True)


def named(processes, *names):
    return those(processes, lambda process: process.name() in names)


def signal_all(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)
