"""The directories of links in which `resurge test-resume` runs a script."""

from resurge.resume_test.scratch import LinkTree


def test_a_directory_beside_the_working_one_can_be_hidden(tmp_path):
    for name in ("code", "data", "out"):
        (tmp_path / "real" / name).mkdir(parents=True)
    real = tmp_path / "real/code"
    stand_in = LinkTree(tmp_path / "files", [real / "../out"]).add_working_directory(real)
    assert sorted(path.name for path in stand_in.parent.iterdir()) == ["code", "data"]
