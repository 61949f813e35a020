"""The node's compile cache, and the archives that carry it."""

import json
import os
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

import pytest
from full_disk import SimulatedDisk
from support import PLAIN_USER, needs_root

from ckpt.launcher.options import Endpoint
from ckpt.launcher.protocol import RankAssignment, StartWorkers
from ckpt.launcher.workers import compile_cache, compile_store
from ckpt.launcher.workers.compile_cache import CompileCacheSync, publishing_turn
from ckpt.launcher.workers.compile_store import CacheFile, CompileStore, choose_files, list_files
from resurge.site.run_watcher import wait_until

STORE = Path("store")


def write(cache, files):
    for name, content in files.items():
        Path(cache, name).parent.mkdir(parents=True, exist_ok=True)
        Path(cache, name).write_bytes(content)


def publish(node, files):
    write(node, files)
    return CompileStore(STORE, Path(node)).publish(list_files(Path(node)))


def fetch(node):
    Path(node).mkdir(exist_ok=True)
    CompileStore(STORE, Path(node).absolute()).fetch()
    return {file.name: Path(node, file.name).read_bytes() for file in list_files(Path(node))}


def archives():
    return sorted(STORE.glob("*/*"))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Return the place of the node's cache, in an environment that is restored afterwards."""
    names = ("TORCHINDUCTOR", "TRITON")
    env = {name: value for name, value in os.environ.items() if not name.startswith(names)}
    monkeypatch.setattr(os, "environ", env | {"LOGNAME": "ann", "HOME": str(tmp_path)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    compile_cache._has_triton_cache_at_home.cache_clear()
    return tmp_path / "torchinductor_ann"


def test_each_file_is_stored_once_and_a_nodes_own_files_stay():
    assert publish("a", {"ab/one.py": b"1"}) == 1
    assert publish("b", {"ab/one.py": b"1", "cd/two.py": b"2"}) == 1
    assert publish("b", {}) == 0
    write("c", {"ab/one.py": b"its own"})

    assert fetch("c") == {"ab/one.py": b"its own", "cd/two.py": b"2"}
    assert [path.stat().st_mode & 0o777 for path in archives()] == [0o600] * 2


def test_locks_links_and_half_written_files_are_not_stored():
    import msgspec._core

    library = Path(msgspec._core.__file__).read_bytes()
    whole = {"ab/whole.so": library, "headers/whole.h.gch": b"gpch+014" * 9}
    partial = {"ab/cut.so": library[:4096], "ab/empty.so": b"", "h/cut.h.gch": b"gpcWrite" * 9}
    temporary = ("locks/a.lock", "ab/.1.2.tmp", "triton/0/KEY/tmp.pid_1/kernel.cubin")
    write("a", dict.fromkeys(temporary, b"x"))
    Path("a/ab/link.py").symlink_to("whole.so")
    publish("a", whole | partial)

    assert fetch("b") == whole


def test_a_triton_group_names_the_new_nodes_files_and_only_if_all_are_there():
    def group(*names):
        return json.dumps({"child_paths": {name: f"/gone/{name}" for name in names}}).encode()

    groups = {"K/__grp__k.json": group("k.cubin"), "L/__grp__l.json": group("l.cubin")}
    publish("a", groups | {"K/k.cubin": b"code"})

    files = fetch("b")
    assert files.keys() == {"K/__grp__k.json", "K/k.cubin"}
    paths = json.loads(files["K/__grp__k.json"])["child_paths"]
    assert paths == {"k.cubin": str(Path("b/K/k.cubin").absolute())}


def test_the_last_used_files_are_chosen_within_the_limit():
    sizes = {"old": 4, "huge": 99, "stored": 1, "newer": 4, "newest": 4}
    files = [CacheFile(name, size, 0, used) for used, (name, size) in enumerate(sizes.items())]
    assert [file.name for file in choose_files(files, {"stored"}, 10)] == ["newest", "newer"]


def test_the_limit_counts_what_other_nodes_have_stored(monkeypatch):
    monkeypatch.setattr(compile_store, "MAX_BYTES", 10)
    assert (publish("a", {"one": b"123456"}), publish("b", {"two": b"123456"})) == (1, 0)


@pytest.mark.parametrize("other", [("VERSION", 2), ("platform_digest", lambda: "another CPU")])
def test_archives_of_another_version_or_platform_are_left_alone(monkeypatch, other):
    with monkeypatch.context() as patch:
        patch.setattr(compile_store, *other)
        publish("a", {"one": b"1"})
    assert (fetch("b"), len(archives())) == ({}, 1)


@pytest.mark.parametrize(
    "damage", [lambda data: data[:50], lambda data: data[:40] + b"?" + data[41:]]
)
def test_a_damaged_archive_is_deleted_and_its_files_can_be_stored_again(damage):
    content = {"one": bytes(range(200))}
    publish("a", content)
    archives()[0].write_bytes(damage(archives()[0].read_bytes()))

    assert (fetch("b"), archives()) == ({}, [])
    publish("a", {})
    assert fetch("b") == content


@pytest.mark.parametrize(
    "expose",
    [
        lambda path: path.chmod(0o620),
        pytest.param(lambda path: os.chown(path, PLAIN_USER.pw_uid, -1), marks=needs_root),
    ],
)
def test_an_archive_that_another_user_could_have_written_is_not_loaded(expose):
    publish("a", {"one": b"1"})
    expose(archives()[0])
    assert fetch("b") == {}


def test_no_file_lands_outside_the_cache(tmp_path):
    publish("a", {"one": b"1"})
    with zipfile.ZipFile(archives()[0], "a") as archive:
        for name in ("../outside", f"{tmp_path}/outside"):
            archive.writestr(name, "x")
    assert fetch("b") == {"one": b"1"}
    assert not Path("outside").exists()


def test_a_full_disk_leaves_no_file_and_the_next_try_works(monkeypatch):
    write("a", {"one": b"1"})
    store, disk = CompileStore(STORE, Path("a")), SimulatedDisk(monkeypatch)
    disk.is_full = True
    with pytest.raises(OSError, match="quota"):
        store.publish(list_files(Path("a")))
    assert not archives()
    disk.is_full = False
    assert store.publish(list_files(Path("a"))) == 1


@pytest.mark.parametrize(
    ("nodes", "expected"), [(1, [0]), (3, [0, 1, 2]), (2000, range(0, 2000, 250))]
)
def test_a_few_nodes_from_all_over_the_job_store_their_files(nodes, expected):
    tasks = [RankAssignment(0, "", node, 0, local, 2) for node in range(nodes) for local in (0, 1)]
    turns = [(task.node_rank, publishing_turn(task, tasks)) for task in tasks]
    assert [(turn, node) for node, turn in turns if turn is not None] == list(enumerate(expected))
    assert publishing_turn(None, tasks) is None


@pytest.mark.parametrize(("exit_code", "left"), [(75, {"new": b"1", "read": b"1"}), (0, {})])
def test_files_in_recent_use_are_kept_until_the_run_finishes(cache, exit_code, left):
    write(cache, {"stale": b"1", "read": b"1"})
    os.utime(cache / "stale", (1, 1))
    os.utime(cache / "read", (time.time(), 1))
    compile_cache.secure_node_cache()
    own, sync = RankAssignment(1, "n1", 0, 0, 0, 1), CompileCacheSync()
    write(cache, {"new": b"1"})
    os.utime(cache, (0, time.time() + 1))  # the kernel's clock for files may lag
    variables = {"RESURGE_COMPILE_CACHE": bytes(STORE.absolute())}
    start = StartWorkers(0, [own], 1, Endpoint("", 0), None, variables)

    sync.start(start, own)
    wait_until(lambda: list(STORE.glob("*/*.zip")), "an archive")
    sync.close(exit_code)
    sync._thread.join()

    assert fetch("b") == left


def test_a_warm_cache_is_kept_and_closed_to_other_users(cache):
    write(cache, {"ab/kernel.py": b"1"})
    cache.chmod(0o775)
    compile_cache.secure_node_cache()
    assert cache.stat().st_mode & 0o777 == 0o700
    assert tempfile.gettempdir() == str(cache.parent)


@needs_root
@pytest.mark.parametrize("kind", ["file", "link"])
def test_what_another_user_has_put_there_moves_every_job_to_one_private_place(cache, kind):
    write("theirs", {"kernel.py": b"1"})
    if kind == "link":
        cache.symlink_to("theirs")
    else:
        shutil.move("theirs", cache).chmod(0o777)
    os.lchown(cache if kind == "link" else cache / "kernel.py", PLAIN_USER.pw_uid, -1)

    for _ in range(2):
        tempfile.tempdir = str(cache.parent)
        compile_cache.secure_node_cache()
        (private,) = cache.parent.glob("resurge-tmp-*")
        assert os.environ["TMPDIR"] == str(private)


@pytest.mark.parametrize(
    ("variables", "directory", "expected"),
    [
        ({}, ".", "torchinductor_ann/triton/3"),
        ({"TRITON_CACHE_DIR": "mine"}, ".", "mine"),
        ({"TRITON_HOME": "mine"}, ".", None),
        ({"TORCHINDUCTOR_CACHE_DIR": "mine"}, ".", None),
        ({"RESURGE_COMPILE_CACHE": ""}, ".", None),
        ({}, ".triton/cache", None),
    ],
)
def test_tritons_cache_moves_only_if_nothing_is_lost(cache, variables, directory, expected):
    Path(directory).mkdir(parents=True, exist_ok=True)
    os.environ.update({"LOCAL_RANK": "3", "RESURGE_COMPILE_CACHE": "store"} | variables)
    compile_cache.secure_node_cache()
    compile_cache.place_worker_caches()

    found = os.environ.get("TRITON_CACHE_DIR")
    assert (found and os.path.relpath(found)) == expected
    assert variables.items() <= os.environ.items()
