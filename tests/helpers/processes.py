"""Filters and signals processes, any of which may exit at any moment."""

from contextlib import suppress

import psutil


def those(processes, condition):
    """Return the living processes that meet a condition."""
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            is_alive = process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            if is_alive and condition(process):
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
