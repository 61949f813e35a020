"""The position in an epoch loop, in one process."""

import itertools
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from training import assert_identical

from ckpt.training.data.resume import fast_forward
from resurge import Checkpointer


def test_the_code_after_an_epochs_last_batch_is_neither_skipped_nor_run_twice(folder):
    log = {"epoch_ends": 0}
    for attempt in itertools.count():
        try:
            with Checkpointer(folder, {"log": log}) as checkpointer:
                for _ in checkpointer.epochs(2):
                    for _ in checkpointer.batches(range(2)):
                        checkpointer.step()
                    checkpointer.save()
                    if attempt == 0:
                        raise KeyError
                    log["epoch_ends"] += 1
            break
        except KeyError:
            pass
    assert log == {"epoch_ends": 2}


def test_fast_forward_neither_restarts_an_iterator_nor_fails_at_its_end():
    class Restarting:
        """Starts over at each call of iter(), as Lightning's CombinedLoader does."""

        def __iter__(self):
            self.rest = iter(range(5))
            return self

        def __next__(self):
            return next(self.rest)

    batches = iter(Restarting())
    fast_forward(batches, 1)
    fast_forward(batches, 2)
    assert next(batches) == 3
    fast_forward(batches, 9)
    assert next(batches, None) is None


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
    assert_identical(attempt("resumed", None), attempt("uninterrupted", None))


def test_a_named_save_after_the_last_batch_resumes_with_the_next_epoch(folder):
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
