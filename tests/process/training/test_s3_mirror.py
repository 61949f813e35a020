"""The mirror, on a real S3 server."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from ports import free_port, is_listening
from ranks import on_ranks
from support import unavailable
from training import assert_identical, build, train

from resurge import Checkpointer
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
    ports = [free_port() for _ in flags]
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

    with subprocess.Popen(argv) as server:
        try:
            wait_until(lambda: is_listening(ports[0]), "the S3 server")
            fsspec.filesystem("s3").mkdir("bucket")
            yield "s3://bucket/runs/a"
        finally:
            server.kill()


def weights_after(folder, steps, mirror):
    return train(folder, steps, mirror=mirror, keep=2)["model"].state_dict()


def resume(folder, mirror):
    with Checkpointer(folder, build(), mirror=mirror) as checkpointer:
        return checkpointer.restore()


def test_a_run_resumes_from_s3_when_its_directory_is_lost(folder, s3):
    expected = on_ranks(2, weights_after, "uninterrupted", 10, None)
    for steps in (2, 4, 7):
        on_ranks(2, weights_after, folder, steps, s3)
    manifests = fsspec.filesystem("s3").glob(f"{s3}/*/manifest.json")
    assert [json.load(fsspec.open(f"s3://{m}").open())["step"] for m in manifests][1:] == [7]
    shutil.rmtree(folder)
    assert on_ranks(2, resume, folder, s3) == [7, 7]
    assert_identical(on_ranks(2, weights_after, folder, 10, s3), expected)
