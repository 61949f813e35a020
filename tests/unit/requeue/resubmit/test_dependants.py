"""How a dependency on a run is handed on to its next job."""

import pytest

from requeue.resubmit.dependants import clauses_on, repointed


@pytest.mark.parametrize(
    ("dependency", "handle", "successor", "then"),
    [
        ("afterok:7(failed)", "7", 9, "afterok:9"),
        ("afterok:7(failed),afterok:77(unfulfilled)", "7", 9, "afterok:77,afterok:9"),
        ("afterok:7(failed)?afterany:3(unfulfilled)", "7", 9, "afterany:3?afterok:9"),
        ("singleton(unfulfilled),afterok:5_*(failed)", "5_1", None, "singleton,afterok:5_*"),
        ("afterany:7(unfulfilled),afterok:5_2(failed)", "5_1", None, None),
    ],
)
def test_only_the_wait_for_success_is_handed_on(dependency, handle, successor, then):
    ours = clauses_on(dependency, 7, handle)
    renewed = [f"afterok:{successor}"] if successor else ours
    assert (repointed(dependency, ours, renewed) if ours else None) == then
