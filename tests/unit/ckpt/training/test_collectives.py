"""The consensus on a step to save, among threads that drift apart over a real store."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ckpt.training.collectives import SaveKind, SaveStepConsensus

RANKS = 5


@pytest.mark.parametrize("seed", range(4))
def test_all_ranks_get_the_same_answers_at_the_same_steps(seed):
    store = dist.HashStore()
    agreements = [SaveStepConsensus(store, rank, RANKS, poll_seconds=0.01) for rank in range(RANKS)]

    def live(rank):
        dice, answers = random.Random(seed * RANKS + rank), []
        for step in itertools.count(101):
            time.sleep(dice.random() * 0.002 * (rank + 1))
            leaving = rank == seed and len(answers) >= 5
            wish = (
                SaveKind.EXIT
                if leaving
                else SaveKind.SAVE
                if dice.random() < 0.05
                else SaveKind.NOTHING
            )
            lead = dice.randrange(5) if rank == 0 and not leaving else 0
            if agreed := agreements[rank].after_step(wish, lead):
                answers.append((step, agreed))
            if agreed is SaveKind.EXIT:
                break
        return answers

    with ThreadPoolExecutor(RANKS) as pool:
        first, *others = pool.map(live, range(RANKS))
    for agreement in agreements:
        agreement.close()
    assert len(first) > 5
    assert others == [first] * (RANKS - 1)
    assert store.num_keys() == RANKS + 2  # those of the last round
