"""What the Checkpointer does so that its launcher sees progress, and a prompt exit."""

import re
import signal
import threading
from pathlib import Path

import pytest

from ckpt.ipc import own_status_block
from ckpt.storage.mirror import Mirror
from resurge import Checkpointer


def test_a_loaders_replay_shows_progress(folder):
    with Checkpointer(folder, {}) as checkpointer:
        for index, _ in checkpointer.batches(range(99)):
            checkpointer.step()
            if index == 49:
                break
    with Checkpointer(folder, {}) as checkpointer:
        batches, before = checkpointer.batches(range(99)), own_status_block().heartbeat_count
        assert next(batches) == (50, 50)
        assert own_status_block().heartbeat_count - before >= 50


def test_exiting_does_not_wait_for_the_mirror_which_the_next_start_catches_up(folder, monkeypatch):
    is_slow, copy = True, Mirror._copy
    monkeypatch.setattr(Mirror, "_copy", lambda *given: never.wait() if is_slow else copy(*given))
    never = threading.Event()
    with pytest.raises(SystemExit), Checkpointer(folder, {}, mirror="mirror") as checkpointer:
        signal.raise_signal(signal.SIGUSR1)
        checkpointer.step()
    own_status_block().signal = 0
    is_slow = False
    with Checkpointer(folder, {}, mirror="mirror") as checkpointer:
        assert checkpointer.restore() == 1
    assert Path("mirror/step_1/manifest.json").exists()
    never.set()


def test_a_displaced_handler_is_named_once(folder, caplog):
    def librarys_handler(*_):
        pass

    with Checkpointer(folder, {}) as checkpointer:
        for _ in range(3):
            signal.signal(signal.SIGUSR1, librarys_handler)
            checkpointer.step()
    assert len(re.findall(r"SIGUSR1 has been replaced by \S+librarys_handler", caplog.text)) == 1
