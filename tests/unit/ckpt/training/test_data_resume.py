"""The position in an epoch loop, in one process."""

import itertools
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from training import assert_identical

from resurge import Checkpointer


def test_an_epochs_tail_is_neither_skipped_nor_run_twice(folder):
    log = {"tails": 0}
    for attempt in itertools.count():
        try:
            with Checkpointer(folder, {"log": log}) as checkpointer:
                for _ in checkpointer.epochs(2):
                    for _ in checkpointer.batches(range(2)):
                        checkpointer.step()
                    checkpointer.save()
                    if attempt == 0:
                        raise KeyError
                    log["tails"] += 1
            break
        except KeyError:
            pass
    assert log == {"tails": 2}


class Bar:
    """Wraps a loader as tqdm does."""

    def __init__(self, iterable):
        self.iterable = iterable

    def __iter__(self):
        yield from self.iterable


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("fatal", [(1, 0), (1, 2)], ids=["between epochs", "within one"])
def test_a_loader_within_a_progress_bar(kind, fatal):
    def attempt(folder, fatal):
        torch.manual_seed(0)
        loader = kind(range(12), 3, shuffle=True, generator=torch.Generator().manual_seed(1))
        state = {"log": {"seen": []}} | ({} if kind is DataLoader else {"loader": loader})
        with suppress(KeyError), Checkpointer(folder, state, every=1) as checkpointer:
            for epoch in checkpointer.epochs(3):
                for index, batch in checkpointer.batches(Bar(loader)):
                    if (epoch, index) == fatal:
                        raise KeyError
                    state["log"]["seen"] += [batch, torch.rand(1)]
                    checkpointer.step()
                checkpointer.save()
        return state["log"]

    attempt("resumed", fatal)
    assert_identical(attempt("resumed", None), attempt("whole", None))


def test_the_best_from_an_epochs_tail_goes_on_with_the_next_epoch(folder):
    with Checkpointer(folder, {}) as checkpointer:
        for epoch in checkpointer.epochs(3):
            for index, _ in checkpointer.batches(range(4)):
                checkpointer.step()
                if index == 1:
                    checkpointer.save("middle")
            if epoch == 0:
                checkpointer.save("best")
        checkpointer.restore("middle")
        assert len(list(checkpointer.batches(range(5)))) == 5
        checkpointer.restore("best")
        assert list(checkpointer.epochs(3)) == [1, 2]
