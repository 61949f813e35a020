"""The manifest, and listing a directory."""

import pytest
from outages import lost_mount

from ckpt.storage import directory
from ckpt.storage.directory import (
    CorruptCheckpoint,
    Manifest,
    decode_manifest,
    encode_manifest,
)


def test_any_changed_byte_of_a_manifest_is_noticed():
    text = encode_manifest(Manifest(step=3, world_size=2, config={"lr": "0.1"}))
    assert decode_manifest(text, "here").config == {"lr": "0.1"}
    for place in range(len(text)):
        with pytest.raises(CorruptCheckpoint):
            decode_manifest(text[:place] + bytes([text[place] ^ 1]) + text[place + 1 :], "here")


def test_a_directory_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "mount/run").mkdir(parents=True)
    with lost_mount(tmp_path / "mount"), pytest.raises(OSError, match="not connected"):
        directory.steps(tmp_path / "mount/run")
