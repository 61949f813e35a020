"""Several launchers without Slurm: torchrun's rendezvous backends, and nodes that come and go."""

import os
import shutil
import signal
import subprocess
from contextlib import ExitStack

import pytest
from launching import (
    LEARN,
    RESURGE,
    assert_learned_as_if_undisturbed,
    await_log,
    await_steps,
    finish,
    log,
    started,
    worker_pid,
)
from ports import free_port
from support import assert_one_line_error, run, unavailable

from ckpt.launcher.coordination.store import TCPStoreBackend
from ckpt.launcher.options import Endpoint, RendezvousOptions
from ckpt.runs.job_key import JobKey
from resurge.site.run_watcher import wait_until


@pytest.fixture(autouse=True)
def job_key(away_from_any_real_cluster, monkeypatch):
    monkeypatch.setenv("RESURGE_JOB_KEY", "a key for this test")


@pytest.fixture
def start():
    with ExitStack() as stack:
        yield lambda *argv, **options: stack.enter_context(started(*argv, **options))


def test_static_nodes_get_the_ranks_and_the_port_that_they_ask_for(script, start):
    name = script("""
names = "GROUP_RANK RANK WORLD_SIZE MASTER_ADDR MASTER_PORT"
os.write(1, f"{sys.argv[1]}: {' '.join(map(os.environ.get, names.split()))}\\n".encode())""")
    port = free_port()
    flags = ["--nnodes=3", "--master_addr=127.0.0.1", f"--master-port={port}", "--no-warm-start"]
    finish(*(start(RESURGE, "run", *flags, f"--node-rank={r}", name, str(r)) for r in (2, 1, 0)))
    assert sorted(log().splitlines()) == [f"{r}: {r} {r} 3 127.0.0.1 {port}" for r in range(3)]


def test_a_job_grows_when_a_node_joins_and_shrinks_when_it_is_signalled(start):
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
    leader = start(node[0], node[1], "--node-rank=0", *node[2:])
    wait_until(lambda: "command/1" in etcd_keys(etcd), "the first launcher to become the leader")
    others = [start(*node) for _ in range(2)]
    await_steps(2, 25)
    leader.kill()
    await_log("restart 1, with 2 ranks")
    await_steps(2)
    finish(*others)
    assert etcd_keys(etcd) == ""
    assert_learned_as_if_undisturbed(".", 2)


@pytest.mark.parametrize("backend", ["c10d", "etcd"])
def test_messages_without_the_key_are_ignored_and_the_job_goes_on(start, request, backend):
    address = request.getfixturevalue("etcd") if backend == "etcd" else f"127.0.0.1:{free_port()}"
    flags = [f"--rdzv-backend={backend}", f"--rdzv-endpoint={address}", "--rdzv-id=job"]
    node = [RESURGE, "run", *flags, "--nnodes=2", "--local-addr=127.0.0.1", LEARN]
    nodes = [start(*node) for _ in range(2)]
    await_steps(2)
    endpoint = Endpoint("127.0.0.1", int(address.partition(":")[2]))
    if backend == "etcd":  # the key gives only the prefix, which anyone can list
        from ckpt.launcher.coordination.etcd import EtcdBackend

        key = JobKey(os.environ["RESURGE_JOB_KEY"], "job")
        store = EtcdBackend(RendezvousOptions(endpoints=[endpoint]), "job", key)
    else:
        store = TCPStoreBackend(endpoint, "job")
    for number in range(1, 20):
        store.put_command(number, b'{"type": "Exit", "code": 0}')
    store.put_status(7, b"not even JSON", is_urgent=True)
    await_log("ignoring a message without the job's key")
    await_steps(2)
    os.kill(worker_pid(1), signal.SIGKILL)
    await_log("restart 1, in place")
    await_steps(2)
    finish(*nodes)
    assert_learned_as_if_undisturbed(".", 2)


def test_a_job_without_a_key_runs_and_says_what_that_risks(script, start, monkeypatch):
    monkeypatch.delenv("RESURGE_JOB_KEY")
    flags = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    name = script("")
    finish(*(start(RESURGE, "run", *flags, f"--node-rank={r}", name) for r in (0, 1)))
    assert log().count("this job has no key") == 1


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


def test_a_spare_that_is_signalled_disturbs_nobody(script, start):
    name = script("print('ready')\nwhile not os.path.exists('finish'): time.sleep(0.05)")
    flags = ["--nnodes=1", "--spares=1", f"--master-port={free_port()}", "--no-warm-start"]
    flags += ["--rdzv-conf=last_call_timeout=60"]
    first, spare = (start(RESURGE, "run", *flags, f"--node-rank={r}", name) for r in (0, 1))
    await_log("ready")
    spare.send_signal(signal.SIGINT)
    assert spare.wait(120) == 130
    finish(first)
    assert log().count("ready") == 1
