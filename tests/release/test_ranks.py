"""The parts of a release's surface and checkpoints whose tests need ranks still work."""

import pytest
from ranks import on_ranks
from release.loops import sharded_loop
from release.stored import assert_holds, copy_checkpoints, for_each_release
from release.surface import assert_kept, launcher, preflight

pytestmark = for_each_release


@pytest.mark.parametrize("kind", ["fsdp1", "fsdp2"])
def test_each_rank_gets_its_shards_and_its_own_values_back(release, kind, tmp_path):
    folder, stored = copy_checkpoints(release, kind, tmp_path)

    found = on_ranks(2, sharded_loop, kind, folder, 1, 5)
    again = on_ranks(2, sharded_loop, kind, folder, 2, 6)

    for rank in range(2):
        assert_holds(found[rank]["3"], stored[rank]["3"])
        assert found[rank]["5"] != found[rank]["3"]
        assert_holds(again[rank]["5"], found[rank]["5"])


@pytest.mark.parametrize("section", [launcher, preflight])
def test_the_surface_of_commands_that_start_ranks_is_kept(release, section, tmp_path):
    assert_kept(release, section, tmp_path)
