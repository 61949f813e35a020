"""`resurge preflight` by a plain user, on nodes whose faults are simulated."""

import json

from support import PLAIN_USER, SCRIPTS, run

from resurge.sandbox.faults import inject
from resurge.site.run_watcher import wait_until


def test_one_table_names_each_bad_node_and_leaves_no_trace(start_cluster, wheel_bin):
    cluster = start_cluster(bare=True, admin=PLAIN_USER, bin_folder=wheel_bin)
    top, sandbox = cluster.top, cluster.sandbox
    run("cc", "-shared", "-fPIC", "-o", top / "bad.so", SCRIPTS / "bad_silicon.c")
    (top / "task-prolog").write_text(f"""#!/bin/sh
grep -v 'export PATH' {sandbox.folder}/$SLURMD_NODENAME/env
echo print a greeting from the site
echo export LD_PRELOAD={top}/bad.so
case $SLURMD_NODENAME in
    n2) echo export WRONG_PRODUCTS=1;;
    n3) echo export SLOW_NETWORK=1;;
    n4) exit 1;;
esac
""")
    (top / "task-prolog").chmod(0o755)
    inject(sandbox, "n1", "ecc", gpu=3, lasting=True)  # which is not the job's
    inject(sandbox, "n2", "hot", gpu=1)
    inject(sandbox, "n3", "nvlink", lasting=True)
    inject(sandbox, "n3", "ib-down")

    command = "resurge preflight runs/gpt --state-size=3MB --json >report.json"
    job = cluster.submit(
        f"SLURM_TASK_PROLOG={top}/task-prolog {command}", "--nodes=4 --gpus-per-node=2"
    )
    wait_until(lambda: cluster.slurm.job(job).ended, "the preflight", 400)

    report = json.loads((cluster.work / "report.json").read_text())
    rows = {f"{row['subject']}: {row['check']}": row for row in report["checks"]}
    assert {key for key, row in rows.items() if row["verdict"] == "faulty"} == {
        "GPU 1 (0000:2a:00) on n2: temperature",
        "device cpu on n2: matrix product",
        "GPU 0 (0000:1b:00) on n3: NVLinks",
        "GPU 0 (0000:1b:00) on n3: DCGM memory",
        "node n3: InfiniBand",
        "node n3: all-reduce in pairs",
        "node n4: answer",
        "nodes: to leave out",
    }
    assert (report["nodes"], report["exclude"]) == ("n[1-4]", "n[2-4]")
    assert rows["nodes: to leave out"]["advice"] == "#SBATCH --exclude=n[2-4]"
    assert all(row["advice"] for row in rows.values() if row["verdict"] != "healthy")
    assert rows["nodes n[1-3]: PyTorch"]["verdict"] == "could_not_check"  # it has no GPU to use
    assert rows["nodes n[1-2]: checkpoint"]["reading"].startswith("written and restored")
    assert rows["GPU 1 (0000:2a:00) on n1: DCGM memory"]["reading"] == "passed"

    assert cluster.slurm.job(job).exit_code == 2
    assert not cluster.events("saved", "restored"), "the run would expect that checkpoint"
    left = {path.name for path in cluster.work.iterdir()}
    assert left == {".resurge", "job.sh", "report.json", f"slurm-{job}.out", "train.py"}
