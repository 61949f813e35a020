"""Classifying live exceptions, as real clients raise them against a server on this machine."""

import asyncio
import errno
import pickle
import ssl
import urllib.request

import pytest
import torch
import torch.distributed.checkpoint as dcp
from ports import free_port
from web import Endpoint

from ckpt.diagnosis.classify import cause_to_propagate, classify, describe
from ckpt.training.state.tensors import NonFiniteError
from resurge import ResurgeError
from slurm_hooks.core.causes import Cause


def raised_by(work, *arguments):
    with pytest.raises(BaseException) as caught:
        work(*arguments)
    return caught.value


def get_with(client, url):
    if client == "urllib":
        return urllib.request.urlopen(url)
    module = pytest.importorskip(client)
    if client == "aiohttp":

        async def get():
            async with module.ClientSession(raise_for_status=True) as session:
                await session.get(url)

        return asyncio.run(get())
    if client == "botocore.session":
        config = pytest.importorskip("botocore.config").Config(retries={"total_max_attempts": 1})
        keys = {"aws_access_key_id": "a", "aws_secret_access_key": "b", "region_name": "c"}
        s3 = module.Session().create_client("s3", endpoint_url=url, config=config, **keys)
        return s3.get_object(Bucket="bucket", Key="key")
    return module.get(url).raise_for_status()


@pytest.mark.parametrize("client", ["urllib", "requests", "httpx2", "aiohttp", "botocore.session"])
def test_a_clients_error_is_classified_by_its_status_or_type(client, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    if client != "urllib":
        pytest.importorskip(client)
    causes = {}
    with Endpoint(lambda: "timed out") as server:
        for server.status in (403, 404, 429, 503):
            error = raised_by(get_with, client, f"http://127.0.0.1:{server.port}")
            causes[server.status] = classify(error).cause
    causes["refused"] = classify(
        raised_by(get_with, client, f"http://127.0.0.1:{free_port()}")
    ).cause
    passing = [key for key, cause in causes.items() if cause is Cause.NETWORK]
    assert (passing, causes[404]) == ([429, 503, "refused"], Cause.USER_ERROR)


def chained(outer, inner, how="__cause__"):
    setattr(outer, how, inner)
    return outer


def os_error(number, *path):
    return OSError(number, "in any language", *path)


def hiding(outer, inner):
    return chained(chained(outer, inner, "__context__"), True, "__suppress_context__")


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (os_error(errno.ESTALE), Cause.STORAGE),
        (os_error(errno.ENOTCONN, "/mnt/a"), Cause.STORAGE),
        (os_error(errno.ETIMEDOUT, "/mnt/a"), Cause.STORAGE),
        (os_error(errno.ETIMEDOUT), Cause.NETWORK),
        (os_error(errno.ENOENT, "/data/503 timeout"), Cause.USER_ERROR),
        (OSError(errno.EADDRINUSE, "Address already in use"), Cause.USER_ERROR),
        (KeyError("Connection timed out"), Cause.USER_ERROR),
        (chained(RuntimeError("cannot load"), os_error(errno.EIO)), Cause.STORAGE),
        (chained(RuntimeError("cannot load"), TimeoutError(), "__context__"), Cause.NETWORK),
        (chained(KeyError("fallback"), TimeoutError(), "__context__"), Cause.USER_ERROR),
        (hiding(ValueError("no such shard"), TimeoutError()), Cause.USER_ERROR),
        (chained(ConnectionResetError(), ssl.SSLCertVerificationError()), Cause.USER_ERROR),
        (
            chained(
                RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."),
                ConnectionResetError(),
            ),
            Cause.HOST_OOM,
        ),
        (ResurgeError("cannot use 'Input/output error' as a name"), Cause.USER_ERROR),
        (hiding(ResurgeError("cannot write"), os_error(errno.EIO)), Cause.STORAGE),
        (hiding(ResurgeError("cannot write"), os_error(errno.EACCES)), Cause.USER_ERROR),
        (pickle.loads(pickle.dumps(ResurgeError("x", cause=Cause.NETWORK))), Cause.NETWORK),
        (pickle.loads(pickle.dumps(NonFiniteError("w", 3))), Cause.NUMERICS),
    ],
    ids=repr,
)
def test_the_cause_is_found_along_the_chain(error, cause):
    assert classify(error).cause is cause


def test_a_read_only_directory_is_not_waited_for_on_any_rank():
    error = hiding(ResurgeError("cannot make it"), os_error(errno.EROFS))
    assert classify(error).is_permanent
    assert cause_to_propagate(error) is Cause.USER_ERROR


def test_a_chain_that_loops_ends():
    first, second = ValueError(), ValueError()
    assert classify(chained(first, chained(second, first))).cause is Cause.USER_ERROR


def test_dcps_exception_is_classified_and_described_by_what_it_holds():
    class Failing(dcp.FileSystemWriter):
        def write_data(self, plan, planner):
            raise os_error(errno.EIO)

    error = raised_by(lambda: dcp.save({"a": torch.ones(1)}, storage_writer=Failing("out")))
    assert not isinstance(error, Exception)
    assert classify(error).cause is Cause.STORAGE
    assert describe(error) == "OSError: [Errno 5] in any language"
