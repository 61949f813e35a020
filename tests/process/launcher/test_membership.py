"""Several launchers without Slurm: torchrun's ways to meet, and nodes that come and go."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launching import (
    LEARN,
    RESURGE,
    assert_learned_as_if_undisturbed,
    await_log,
    await_steps,
    free_port,
    log,
    started,
)
from support import assert_one_line_error, run, unavailable

from ckpt.launcher.coordination.membership import assign_ranks
from ckpt.launcher.options import Endpoint, Size
from ckpt.launcher.protocol import AgentStatus, StopRequest
from ckpt.training.data.global_batches import GlobalBatches, shard_batch
from resurge import ResurgeError
from resurge.site.run_watcher import wait_until
from slurm_hooks.core.causes import Cause


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *argv, **options: stack.enter_context(started(*argv, **options))


def finish(*launchers):
    Path("finish").touch()
    assert [launcher.wait(120) for launcher in launchers] == [0] * len(launchers)


def test_static_nodes_get_the_ranks_and_the_port_that_they_ask_for(script, start):
    name = script("""
names = "GROUP_RANK RANK WORLD_SIZE MASTER_ADDR MASTER_PORT"
os.write(1, f"{sys.argv[1]}: {' '.join(map(os.environ.get, names.split()))}\\n".encode())""")
    port = free_port()
    flags = ["--nnodes=3", "--master_addr=127.0.0.1", f"--master-port={port}", "--no-warm-start"]
    finish(*(start(RESURGE, "run", *flags, f"--node-rank={r}", name, str(r)) for r in (2, 1, 0)))
    assert sorted(log().splitlines()) == [f"{r}: {r} {r} 3 127.0.0.1 {port}" for r in range(3)]


def test_a_job_grows_when_a_node_joins_and_shrinks_when_it_is_told_to_go(start):
    flags = ["--nnodes=1:3", "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}"]
    node = [RESURGE, "run", *flags, "--rdzv-conf=last_call_timeout=0", LEARN, "0"]
    first = start(*node)
    await_steps(1)
    second = start(*node, "--", env=os.environ | {"PET_NPROC_PER_NODE": "2"})
    await_steps(3)
    second.terminate()
    assert second.wait(120) == 75
    await_steps(1)
    finish(first)
    steps = [int(line.split()[1]) for line in log().splitlines() if line.startswith("step ")]
    assert steps == list(range(1, len(steps) + 1))
    assert_learned_as_if_undisturbed(".", 1, was_resized=True)


def test_losing_the_node_with_the_store_ends_cleanly(start):
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    first, second = (start(RESURGE, "run", *flags, f"--node-rank={r}", LEARN) for r in (0, 1))
    await_steps(2)
    first.kill()
    assert second.wait(120) == 75
    assert log().endswith("lost contact with the job's first node [node_failure]\n")


@pytest.fixture
def etcd(start, tmp_path):
    if not shutil.which("etcd"):
        unavailable("etcd is not installed; `make test` installs it")
    clients, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    urls = {"listen-client": clients, "advertise-client": clients, "listen-peer": peers}
    with (tmp_path / "etcd.log").open("w") as file:
        server = subprocess.Popen(
            ["etcd", "--data-dir=etcd", *(f"--{name}-urls={url}" for name, url in urls.items())],
            stderr=file,
        )
    yield clients.removeprefix("http://")
    server.kill()
    server.wait()


def test_with_etcd_no_node_is_special(etcd, start):
    endpoints = f"--rdzv-endpoint=127.0.0.1:{free_port()},{etcd}"  # the first is down
    flags = ["--rdzv-backend=etcd", endpoints, "--rdzv-id=job", "--local-addr=127.0.0.1"]
    node = [RESURGE, "run", *flags, "--nnodes=2", "--spares=1", "--peer-timeout=6"]
    node += ["--rdzv-conf=last_call_timeout=60", LEARN]
    chair = start(node[0], node[1], "--node-rank=0", *node[2:])
    wait_until(lambda: "order/1" in etcd_keys(etcd), "the first launcher to take the chair")
    others = [start(*node) for _ in range(2)]
    await_steps(2, 25)
    chair.kill()
    await_log("restart 1, with 2 ranks")
    await_steps(2)
    finish(*others)
    assert etcd_keys(etcd) == ""
    assert_learned_as_if_undisturbed(".", 2)


def test_a_new_leader_knows_how_many_restarts_are_left(etcd, start, script):
    name = script("""
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "1":
    sys.exit(3)
print("asleep")
time.sleep(600)""")
    flags = ["--rdzv-backend=etcd", f"--rdzv-endpoint={etcd}", "--rdzv-id=job", "--max-restarts=1"]
    flags += ["--local-addr=127.0.0.1", "--nnodes=2", "--spares=1", "--peer-timeout=6"]
    flags += ["--rdzv-conf=last_call_timeout=60"]
    chair = start(RESURGE, "run", *flags, "--node-rank=0", name)
    wait_until(lambda: "order/1" in etcd_keys(etcd), "the first launcher to take the chair")
    others = [start(RESURGE, "run", *flags, name) for _ in range(2)]
    await_log("asleep")
    chair.kill()
    assert [launcher.wait(120) for launcher in others] == [3, 3]
    assert log().count("resurge: restart ") == 2


def etcd_keys(endpoint):
    from etcd3gw.client import Etcd3Client
    from etcd3gw.exceptions import Etcd3Exception

    try:
        return " ".join(str(item["key"]) for _, item in Etcd3Client(*endpoint.split(":")).get_all())
    except Etcd3Exception:
        return ""


@pytest.fixture
def network(start):
    """Three namespaces on one bridge, which has a fourth to itself. Nothing leads out of them."""
    if not shutil.which("ip") or run("unshare", "--net", "true", check=False).returncode:
        unavailable("network namespaces need root and iproute2")
    holders = [start("unshare", "--net", "sleep", "infinity").pid for _ in range(4)]
    own = os.readlink("/proc/self/ns/net")  # noqa: PTH115
    for pid in holders:
        wait_until(lambda pid=pid: os.readlink(f"/proc/{pid}/ns/net") != own, "a namespace")  # noqa: PTH115
    *nodes, switch = (["nsenter", f"--net=/proc/{pid}/ns/net"] for pid in holders)
    wiring = "link add bridge0 up type bridge\n"
    for n, pid in enumerate(holders[:3]):
        wiring += f"link add port{n} up master bridge0 type veth peer name eth0 netns {pid}\n"
    run(*switch, "ip", "-batch", "-", input=wiring)
    for n, node in enumerate(nodes):
        setup = f"link set lo up\naddress add 192.0.2.{n + 1}/24 dev eth0\nlink set eth0 up\n"
        run(*node, "ip", "-batch", "-", input=setup)
    return nodes, switch


def test_a_node_that_is_cut_off_is_replaced_and_ends_its_workers(network, start, monkeypatch):
    nodes, switch = network
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    flags = ["--nnodes=2", "--spares=1", "--master-addr=192.0.2.1", "--peer-timeout=6"]
    flags += ["--rdzv-conf=last_call_timeout=60"]
    first, second, spare = (
        start(
            *node,
            "resurge",
            "run",
            *flags,
            f"--node-rank={n}",
            f"--local-addr=192.0.2.{n + 1}",
            LEARN,
        )
        for n, node in enumerate(nodes)
    )
    await_steps(2, 25)
    run(*switch, "ip", "link", "set", "port1", "nomaster")  # packets vanish, and nobody is told
    assert second.wait(120) == 75
    await_log("restart 1, with 2 ranks")
    await_steps(2)
    finish(first, spare)
    assert_learned_as_if_undisturbed(".", 2)


def test_nodes_that_never_arrive_are_named_in_one_line(script):
    flags = ["--nnodes=2", f"--master-port={free_port()}", "--rdzv-conf=join_timeout=1"]
    node = [RESURGE, "run", *flags, "--no-warm-start"]
    assert_one_line_error(run(*node, "--node-rank=1", script(""), check=False), "waited 1 s")
    done = run(*node, "--node-rank=0", script(""), check=False)
    assert (done.returncode, done.stderr.count("\n")) == (75, 1)
    assert "only 1 of 2 nodes arrived" in done.stderr


def test_a_spare_that_is_told_to_go_disturbs_nobody(script, start):
    name = script("print('ready')\nwhile not os.path.exists('finish'): time.sleep(0.05)")
    flags = ["--nnodes=1", "--spares=1", f"--master-port={free_port()}", "--no-warm-start"]
    flags += ["--rdzv-conf=last_call_timeout=60"]
    first, spare = (start(RESURGE, "run", *flags, f"--node-rank={r}", name) for r in (0, 1))
    await_log("ready")
    spare.send_signal(signal.SIGINT)
    assert spare.wait(120) == 130
    finish(first)
    assert log().count("ready") == 1


def launcher(number, **fields):
    usual = {"node": f"n{number}", "unit": f"n{number}", "venue": Endpoint("", 0), "capacity": 2}
    return AgentStatus(id=number, position=number, **usual | fields)


def places(seats):
    return [(seat.launcher, seat.first_rank) for seat in seats]


def test_a_spare_takes_the_ranks_of_the_node_that_it_replaces():
    nodes, size = [launcher(n) for n in range(4)], Size(3, 3)
    before = assign_ranks(nodes, [], size)
    drained = launcher(1, drained=StopRequest(Cause.GPU_FAULT, ""))
    expected = [(0, 0), (3, 2), (2, 4)]
    assert places(assign_ranks([nodes[0], *nodes[2:]], before, size)) == expected
    assert places(assign_ranks([nodes[0], drained, *nodes[2:]], before, size)) == expected
    assert places(assign_ranks(nodes, before, size, {"n1"})) == expected
    assert (
        assign_ranks(nodes[:3], before, size, {"n1"}) == before
    )  # a slow node is better than none
    assert assign_ranks(nodes[:2], before, size) == []
    assert places(assign_ranks(nodes[1:3], before, Size(2, 3))) == [(1, 0), (2, 2)]


def test_a_node_is_seated_with_all_its_tasks_or_not_at_all():
    tasks = [launcher(n, unit=f"n{n % 2}", tasks_per_node=2, capacity=1) for n in range(4)]
    seats = assign_ranks(tasks, [], Size(1, 2))
    assert [(s.launcher, s.node_rank, s.first_local_rank) for s in seats] == [
        (0, 0, 0), (2, 0, 1), (1, 1, 0), (3, 1, 1),
    ]  # fmt: skip
    assert places(assign_ranks(tasks[1:], seats, Size(1, 2))) == [(1, 0), (3, 1)]


@given(st.integers(1, 70), st.integers(1, 9), st.integers(1, 9))
def test_any_number_of_ranks_weighs_every_sample_alike(size, most, ranks):
    hands = [shard_batch(list(range(size)), most, rank, ranks) for rank in range(ranks)]
    weights = [0] * size
    for indices, weight in (part for hand in hands for part in hand):
        assert 0 < len(indices) <= most
        for index in indices:
            weights[index] += weight / len(indices) / ranks
    assert len(set(map(len, hands))) == 1
    assert weights == pytest.approx([1 / size] * size)


def test_an_epoch_holds_each_sample_once_in_an_order_of_its_own():
    batches = GlobalBatches(12, batch_size=4, micro_batch_size=4)
    first, second = (
        [i for s in steps for i in batches.at(s)[0].indices] for steps in ([0, 1, 2], [3, 4, 5])
    )
    assert sorted(first) == sorted(second) == list(range(12))
    assert first != second
    assert batches.at(0)[0].indices == first[:4]
    with pytest.raises(ResurgeError, match="batch_size=13 must be a whole number, 1 to 12"):
        GlobalBatches(12, batch_size=13, micro_batch_size=4)
