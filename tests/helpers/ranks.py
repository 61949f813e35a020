"""Runs a function on real gloo ranks, forked from a process that has imported torch."""

import gc
import multiprocessing
import os
import pickle
import socket
import traceback
from multiprocessing.connection import wait

import torch
import torch.distributed as dist

from ckpt.launcher.coordination.store import serve

_FORKS = multiprocessing.get_context("forkserver")
# Only installed modules: the server does not get our sys.path.
_FORKS.set_forkserver_preload(
    [
        "pytest",
        "hypothesis.strategies",
        "resurge.sandbox.cluster",
        "torch.distributed.checkpoint.format_utils",
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torchdata.stateful_dataloader",
        "ckpt.launcher.agent",
        "ckpt.training.checkpointer",
    ]
)


class Killed(Exception):
    """A rank has died without a result."""


def on_ranks(size, work, *arguments):
    """Return each rank's result, or raise the first error. The others are then killed."""
    ranks, results = {}, {}
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(size):
            ours, theirs = _FORKS.Pipe()
            ids = {
                "RANK": rank,
                "LOCAL_RANK": rank,
                "WORLD_SIZE": size,
                "LOCAL_WORLD_SIZE": size,
            }
            env = os.environ | {name: str(number) for name, number in ids.items()}
            process = _FORKS.Process(target=_rank, args=(env, listener, theirs, work, arguments))
            process.start()
            theirs.close()
            ranks[ours] = rank, process
    (_, first), *_ = ranks.values()
    try:
        while pending := [pipe for pipe in ranks if pipe not in results]:
            ready = wait(pending, timeout=300)
            assert ready, f"ranks {[ranks[pipe][0] for pipe in pending]} hang"
            pipe = ready[0]
            try:
                results[pipe], error, trace = pickle.loads(pipe.recv_bytes())
            except EOFError:
                raise Killed(ranks[pipe][0]) from None
            # Rank 0 serves the store, and others can notice its death before its pipe closes.
            if isinstance(error, dist.DistNetworkError) and wait([first.sentinel], timeout=60):
                raise Killed(0) from error
            if error:
                print(trace)
                raise error
        return [results[pipe] for pipe in ranks]
    finally:
        for _, process in ranks.values():
            process.kill()
            process.join()


def _rank(env, listener, pipe, work, arguments):
    gc.freeze()  # or each rank would scan, and so copy, all of torch's objects
    import scripts.fsdp_on_cpus  # noqa: F401

    os.environ.clear()
    os.environ.update(env)
    torch.set_num_threads(1)
    multiprocessing.set_start_method("fork", force=True)  # for DataLoaders
    rank, size, port = int(env["RANK"]), int(env["WORLD_SIZE"]), listener.getsockname()[1]
    if rank == 0:
        store = serve(("127.0.0.1", port), listener.detach())
    else:
        store = dist.TCPStore("127.0.0.1", port, wait_for_workers=False)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    try:
        result = work(*arguments), None, ""
    except SystemExit as exited:
        result = exited.code, None, ""
    except Exception as error:
        result = None, error, traceback.format_exc()
    pipe.send_bytes(pickle.dumps(result))
    pipe.poll(None)  # the other ranks may still need our store
