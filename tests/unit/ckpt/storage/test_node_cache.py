"""The cache through which a node's ranks share the blocks that they fetch."""

import os
import signal
from contextlib import closing

import pytest

from ckpt.storage import memory_limit
from ckpt.storage.node_cache import NodeCache
from ckpt.storage.snapshot import PAGE


@pytest.fixture
def caches():
    """Two ranks of one node."""
    elected = {}
    pair = [NodeCache(lambda proposal: elected.setdefault("node", proposal)) for _ in range(2)]
    with closing(pair[0]), closing(pair[1]):
        yield pair


def read(cache, block, if_fetched):
    data = memoryview(bytearray(PAGE))
    cache.read_into(data, 16_383, block * PAGE, lambda: data.__setitem__(0, if_fetched))
    return data[0]


def test_a_block_that_one_rank_fails_to_fetch_is_fetched_by_the_next(caches):
    with pytest.raises(ZeroDivisionError):
        caches[0].read_into(memoryview(bytearray(PAGE)), 16_383, PAGE, lambda: 1 / 0)
    assert [read(caches[1], 1, 5), read(caches[0], 1, 6), read(caches[0], 2, 7)] == [5, 5, 7]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_rank_that_dies_in_a_fetch_holds_nobody_up(caches):
    read(caches[0], 1, 5)
    if not (pid := os.fork()):
        try:
            data = memoryview(bytearray(PAGE))
            caches[1].read_into(data, 16_383, 2 * PAGE, lambda: signal.raise_signal(signal.SIGKILL))
        finally:
            os._exit(1)
    assert os.waitpid(pid, 0)[1] == signal.SIGKILL
    assert read(caches[0], 2, 6) == 6


def test_what_does_not_fit_in_memory_is_fetched_by_each_rank(caches, monkeypatch):
    monkeypatch.setattr(memory_limit, "snapshot_budget", lambda *_: PAGE)
    assert [read(caches[0], 1, 5), read(caches[0], 2, 6)] == [5, 6]
    assert [read(caches[1], 1, 7), read(caches[1], 2, 8)] == [5, 8]


def test_a_rank_that_finds_another_file_at_the_path_fetches_for_itself(tmp_path):
    with (tmp_path / "other").open("w") as file:
        path = f"/proc/self/fd/{file.fileno()}"
        with closing(NodeCache(lambda _: f"resurge-cache-0 {path}".encode())) as cache:
            assert [read(cache, 1, 5), read(cache, 1, 6)] == [5, 6]
    assert not (tmp_path / "other").stat().st_size
