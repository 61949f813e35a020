"""The mirror, in a folder and on a real S3 server."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import fsspec
import pytest
from ranks import on_ranks
from support import unavailable
from training import assert_identical, build, flip_a_byte, names, train

from resurge import Checkpointer, ResurgeError
from resurge.site.run_watcher import wait_until


@pytest.fixture
def s3(tmp_path, monkeypatch):
    weed = shutil.which("weed", path=f"{os.environ['PATH']}:{sys.prefix}/seaweedfs/bin")
    if not weed:
        unavailable("SeaweedFS is not installed; `make test` installs it where micromamba is")
    flags = [
        f"-{name}.port{rpc}"
        for name in ("s3", "master", "volume", "filer")
        for rpc in ("", ".grpc")
    ]
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in flags]
        ports = [each.getsockname()[1] for each in sockets]
    user = {
        "name": "test",
        "actions": ["Admin"],
        "credentials": [{"accessKey": "id", "secretKey": "key"}],
    }
    Path("s3.json").write_text(json.dumps({"identities": [user]}))
    options = (
        "-dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -volume.max=99 "
        "-master.volumeSizeLimitMB=64 -master.raftHashicorp -s3 -s3.config=s3.json "
        "-s3.port.iceberg=0 -s3.localSocket=s3.sock -filer.localSocket=filer.sock"
    )
    argv = [weed, "server", *options.split(), *map("{}={}".format, flags, ports)]
    for name, value in {
        "ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
        "ACCESS_KEY_ID": "id",
        "SECRET_ACCESS_KEY": "key",
        "EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(f"AWS_{name}", value)

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", ports[0])):
            return True

    with subprocess.Popen(argv) as server:
        try:
            wait_until(is_listening, "the S3 server")
            fsspec.filesystem("s3").mkdir("bucket")
            yield "s3://bucket/runs/a"
        finally:
            server.kill()


def weights_after(folder, steps, mirror):
    return train(folder, steps, mirror=mirror, keep=2)["model"].state_dict()


def test_a_run_goes_on_from_s3_when_its_directory_is_lost(folder, s3):
    whole = on_ranks(2, weights_after, "whole", 10, None)
    for steps in (2, 4, 7):
        on_ranks(2, weights_after, folder, steps, s3)
    manifests = fsspec.filesystem("s3").glob(f"{s3}/*/manifest.json")
    assert [json.load(fsspec.open(f"s3://{m}").open())["step"] for m in manifests][1:] == [7]
    shutil.rmtree(folder)
    assert on_ranks(2, resume, folder, s3) == [7, 7]
    assert_identical(on_ranks(2, weights_after, folder, 10, s3), whole)


def resume(folder, mirror, name=None):
    with Checkpointer(folder, build(), mirror=mirror) as checkpointer:
        return checkpointer.restore(name)


def test_the_mirror_stands_in_for_a_damaged_checkpoint(folder):
    train(folder, 3, mirror="mirror")
    flip_a_byte(folder / "step_3/__0_0.distcp")
    assert resume(folder, "mirror") == 3
    assert names(folder) == ["step_2", "step_3", "step_3.damaged"]


def test_a_damaged_copy_is_passed_over(folder):
    for steps in (2, 3):
        train(folder, steps, mirror="mirror")
    shutil.rmtree(folder)
    for path in Path("mirror").glob("step_3*/__0_0.distcp"):
        flip_a_byte(path)
    assert resume(folder, "mirror") == 2


def test_a_named_checkpoint_is_mirrored(folder):
    with Checkpointer(folder, build(), mirror="mirror") as checkpointer:
        checkpointer.step()
        checkpointer.save("best")
        checkpointer.step()
    shutil.rmtree(folder)
    assert resume(folder, "mirror", "best") == 1


def test_a_broken_mirror_stops_no_training_and_is_caught_up_with(folder, caplog):
    train(folder, 1)
    Path("mirror").touch()
    train(folder, 3, mirror="mirror/a")
    assert "step_3 is not mirrored" in caplog.text
    with pytest.raises(ResurgeError, match="drop mirror= to start over"):
        resume("empty", "mirror/a")
    Path("mirror").unlink()
    resume(folder, "mirror/a")
    assert resume("empty", "mirror/a") == 3


def test_an_unknown_store_is_refused_at_once(folder):
    with pytest.raises(ResurgeError, match="cannot use the mirror"):
        Checkpointer(folder, {}, mirror="s4://bucket")


def test_the_mirror_keeps_milestones_and_drops_what_the_run_went_back_from(folder):
    train(folder, 3, mirror="mirror", keep_every=2)
    train(folder, 8, mirror="mirror")
    with Checkpointer(folder, build(), mirror="mirror", keep=1) as checkpointer:
        checkpointer.restore("step_4")
        checkpointer.step()
    assert names(Path("mirror")) == ["step_2", "step_5"]
