"""The consensus on a step to save, among threads that drift apart over a real store."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ckpt.storage.save_interval import SaveKind
from ckpt.training.collectives import SaveStepConsensus

RANKS = 5


@pytest.mark.parametrize("seed", range(4))
def test_all_ranks_get_the_same_answers_at_the_same_steps(seed):
    store = dist.HashStore()
    instances = [SaveStepConsensus(store, rank, RANKS, poll_seconds=0.01) for rank in range(RANKS)]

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
    assert store.num_keys() == RANKS + 2  # those of the last vote


def test_a_rank_that_gives_up_before_it_votes_holds_nobody_up():
    store = dist.HashStore()
    first, second = (SaveStepConsensus(store, rank, 2, poll_seconds=0.01) for rank in range(2))
    second.abandon()
    second.close()
    assert [first.after_step(SaveKind.SAVE) for _ in range(2)] == [SaveKind.NOTHING] * 2
    first.close()
