"""The manifest, and listing a directory."""

import msgspec
import psutil
import pytest
from outages import lost_mount

from ckpt.storage import directory, io
from ckpt.storage.directory import (
    Block,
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


def test_the_head_of_a_large_manifest_is_verified_without_its_files(tmp_path):
    head = Manifest(step=3, world_size=20_000, config={"lr": "0.1"})
    files = {directory.skeleton_name(rank): (Block.of(b""),) for rank in range(20_000)}
    text = encode_manifest(msgspec.structs.replace(head, files=files))
    (tmp_path / directory.MANIFEST).write_bytes(text)
    io.write_rank_manifest(tmp_path, head, 0, [])
    before = psutil.Process().io_counters().read_chars
    assert directory.read_manifest_head(tmp_path).config == head.config
    assert psutil.Process().io_counters().read_chars - before < len(text) / 4
    (tmp_path / directory.MANIFEST).write_bytes(text.replace(b'"0.1"', b'"0.2"'))
    with pytest.raises(CorruptCheckpoint, match="fails its checksum"):
        directory.read_manifest_head(tmp_path)


def test_a_directory_that_cannot_be_read_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "mount/run").mkdir(parents=True)
    with lost_mount(tmp_path / "mount"), pytest.raises(OSError, match="not connected"):
        directory.steps(tmp_path / "mount/run")
