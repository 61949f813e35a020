"""A program that was written against a release still works. Additions are free."""

import pytest
from release.stored import for_each_release
from release.surface import FAST, assert_kept, broken


@for_each_release
@pytest.mark.parametrize("section", FAST)
def test_the_released_surface_is_kept(release, section, tmp_path):
    assert_kept(release, section, tmp_path)


def test_only_removals_and_new_requirements_count_as_broken():
    released = {"f", "f takes a=", "f requires a"}
    assert broken(released, {"f", "f takes a=", "f takes b=", "g", "g requires c"}) == []
    assert broken(released, {"f", "f requires b"}) == ["gone: f takes a=", "new: f requires b"]
