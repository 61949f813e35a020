"""The consensus on a step to save, among threads that drift apart, and messages without the key."""

import itertools
import os
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch.distributed as dist
from ranks import on_ranks

from ckpt.storage.save_interval import SaveKind
from ckpt.training.collectives import (
    CollectiveError,
    SignedMessages,
    StoreCollectives,
    Tier,
)
from ckpt.training.consensus import SaveStepConsensus

RANKS = 5


def consensus(store, rank, ranks):
    messages = SignedMessages(store, "test")
    return SaveStepConsensus([Tier(messages, rank, ranks)], messages)


def on_nodes(store, sizes):
    """Return a consensus for each rank of nodes of these sizes, and the nodes' stores."""
    top, instances, stores = SignedMessages(store, "test"), [], [dist.HashStore() for _ in sizes]
    for node_rank, size in enumerate(sizes):
        node = SignedMessages(stores[node_rank], "test")
        for rank in range(size):
            tiers = [Tier(node, rank, size, is_top=False), Tier(top, node_rank, len(sizes))]
            instances.append(SaveStepConsensus(tiers[: 1 if rank else 2], top, node))
    return instances, stores


@pytest.mark.parametrize("nodes", [None, (3, 1, 1), (2, 3)], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_all_ranks_get_the_same_answers_at_the_same_steps(seed, nodes, monkeypatch):
    monkeypatch.setattr("ckpt.training.consensus._FAN_IN", 2 + seed)  # trees of 3 to 1 levels
    store = dist.HashStore()
    if nodes:
        instances, node_stores = on_nodes(store, nodes)
    else:
        instances, node_stores = [consensus(store, rank, RANKS) for rank in range(RANKS)], []

    def run_rank(rank):
        rng, answers = random.Random(seed * RANKS + rank), []
        for step in itertools.count(101):
            time.sleep(rng.random() * 0.002 * (rank + 1))
            if rank == seed and len(answers) >= 5:
                wanted, lead = SaveKind.EXIT, 0
            else:
                wanted = SaveKind.SAVE if rng.random() < 0.05 else SaveKind.NOTHING
                lead = rng.randrange(5) if rank == 0 else 0
            if agreed := instances[rank].after_step(wanted, lead):
                answers.append((step, agreed))
            if agreed is SaveKind.EXIT:
                break
        return answers

    with ThreadPoolExecutor(RANKS) as pool:
        first, *others = pool.map(run_rank, range(RANKS))
    for instance in instances:
        instance.close()
    assert len(first) > 5
    assert others == [first] * (RANKS - 1)
    assert store.num_keys() == 4  # the opening and decision of the last vote, and of the close
    assert all(each.num_keys() <= 6 for each in node_stores)  # and the node's maximum in both


@pytest.mark.parametrize("leaving", range(4))
def test_a_rank_that_gives_up_releases_every_node(leaving):
    instances, _ = on_nodes(dist.HashStore(), (2, 2))
    instances.pop(leaving).close()
    assert [each.after_step(SaveKind.SAVE) for each in instances] == [SaveKind.NOTHING] * 3
    for each in instances:
        each.close()
        assert not each._thread.is_alive()


def test_a_rank_that_gives_up_before_it_votes_holds_nobody_up():
    store = dist.HashStore()
    first, second = (consensus(store, rank, 2) for rank in range(2))
    second.close()
    assert [first.after_step(SaveKind.SAVE) for _ in range(2)] == [SaveKind.NOTHING] * 2
    first.close()


def test_a_vote_without_the_key_stops_nobody(monkeypatch):
    store = dist.HashStore()
    outsider = SignedMessages(store, "test")
    outsider.put("0/decision", f"0 {SaveKind.EXIT.value}".encode())
    outsider.put("0/open", b"-1 0")
    monkeypatch.setenv("RESURGE_JOB_KEY", "k" * 16)
    first, second = (consensus(store, rank, 2) for rank in range(2))
    assert first.after_step(SaveKind.SAVE, lead=1) is SaveKind.NOTHING
    assert first.after_step(SaveKind.NOTHING) is SaveKind.SAVE
    first.close()
    second.close()


class Planted:
    def __reduce__(self):
        return os.mkdir, ("planted",)


def sum_after_planting():
    collectives = StoreCollectives()
    for name in ("1/0", "1/0/ready", "1/1") if dist.get_rank() == 0 else ():
        collectives._tiers[0].messages.store.set(name, bytes(33) + pickle.dumps(Planted()))
    dist.barrier()
    total = collectives.gather_broadcast("sum", dist.get_rank, sum)
    collectives.exit_barrier()
    return total


def test_a_pickle_without_the_key_is_never_loaded():
    assert on_ranks(2, sum_after_planting) == [1, 1]
    assert not Path("planted").exists()


def test_an_overwritten_message_is_an_error_and_is_not_decoded():
    messages = SignedMessages(dist.HashStore(), "test")
    messages.put("a", b"signed under another name")
    messages.store.set("b", messages.store.get("a"))
    assert messages.get("b") is None
    with pytest.raises(CollectiveError, match="overwritten"):
        messages.get_all(["a", "b"])
