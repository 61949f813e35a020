"""Finding the rank behind a hang, from stacks and from flight recorders."""

from ckpt.diagnosis.hangs import STOPPED, CollectiveCall, find_culprit, format_ranks, group_stacks


def test_the_suspect_rank_is_the_one_that_waits_for_nobody():
    waiting, reading = "all_reduce (torch/distributed/distributed_c10d.py:9)", "read (data.py:3)"
    assert group_stacks([{waiting: [0]}, {reading: [1]}])[0].ranks == [1]
    assert group_stacks([{reading: [0, 1]}, {"other": [3], reading: [2]}])[0].ranks == [3]
    assert group_stacks([{reading: [0]}, {f"{STOPPED}\n{waiting}": [1, 2]}])[0].ranks == [1, 2]
    assert format_ranks([0, 1, 2, 5, 7, 8]) == "ranks 0-2, 5, 7-8"


def test_a_rank_that_waits_in_another_group_is_not_the_one_to_blame():
    def calls(a, b):
        return [CollectiveCall(name, *call) for name, call in {"a": a, "b": b}.items() if call]

    done, waiting = (4, "barrier", True), (5, "barrier", False)
    ranks = {0: calls(waiting, None), 1: calls(done, waiting), 2: calls(None, done)}
    assert find_culprit(ranks).ranks == [2]
    assert find_culprit({0: calls(waiting, done), 1: calls(waiting, done)}) is None
