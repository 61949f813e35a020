"""Writing a snapshot's files."""

import errno
import fcntl
import os

from ckpt.storage import io
from ckpt.storage.directory import tensor_file_name
from ckpt.storage.snapshot import PAGE, FileExtent, SnapshotBuffer

MIB = 1 << 20


def write(folder, contents, previous=None):
    """One file of 1 MiB for each byte of `contents`."""
    folder.mkdir()
    buffer = SnapshotBuffer()
    mapped = buffer.allocate(PAGE + len(contents) * MIB)
    mapped[PAGE:] = b"".join(bytes([byte]) * MIB for byte in contents)
    extents = {
        tensor_file_name(0, n): FileExtent(PAGE + n * MIB, [MIB]) for n in range(len(contents))
    }
    written = io.write_files(folder, io.BufferSource(memoryview(mapped), extents, {}), previous)
    assert [(folder / name).read_bytes() for name in extents] == [
        bytes([byte]) * MIB for byte in contents
    ]
    return io.PreviousSave(folder, written)


def link_counts(folder):
    return [path.stat().st_nlink for path in sorted(folder.iterdir())]


def test_unchanged_files_are_linked_unless_someone_has_touched_them(tmp_path):
    first = write(tmp_path / "1", b"abcd")
    with (tmp_path / "1/__0_1.distcp").open("ab") as file:
        file.write(b"!")
    (tmp_path / "1/__0_2.distcp").unlink()
    write(tmp_path / "2", b"abcX", first)
    assert link_counts(tmp_path / "2") == [2, 1, 1, 1]


def test_a_simulated_file_system_without_links_or_direct_io(tmp_path, monkeypatch):
    def refuse_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    def refuse_direct(file, command, flags, real=fcntl.fcntl):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return real(file, command, flags)

    logged = []
    monkeypatch.setattr(os, "link", refuse_link)
    monkeypatch.setattr(fcntl, "fcntl", refuse_direct)
    monkeypatch.setattr(io.log, "info", lambda _, message: logged.append(message))
    write(tmp_path / "2", b"a", write(tmp_path / "1", b"a"))
    assert link_counts(tmp_path / "2") == [1]
    assert logged == [f"{tmp_path} refuses O_DIRECT; saves go through the page cache"]


def test_a_frameworks_files_pass_through_a_buffer_unchanged(tmp_path):
    files = {"empty": b"", "adapter/deep/weights": bytes(range(256)) * 70_000, "state": b"{}"}
    for name, data in files.items():
        (tmp_path / "from" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "from" / name).write_bytes(data)
    (tmp_path / "to").mkdir()

    extents = io.lay_out_files(tmp_path / "from")
    source = io.read_files(tmp_path / "from", extents, memoryview(bytearray(20 << 20)))
    written = io.write_files(tmp_path / "to", source)

    assert {name: (tmp_path / "to" / name).read_bytes() for name in files} == files
    assert io.checksums(written) == io.checksum_files(tmp_path / "from", list(files))
