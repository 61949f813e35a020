"""The runbook that `resurge why` names, from what real agents and the controller have written."""

from support import CHECKOUT

from resurge.site.run_watcher import wait_until


def page(name):
    return str(CHECKOUT / f"docs/runbooks/{name}.md")


def test_a_drain_a_run_that_recovered_and_a_refusal_each_get_their_runbook(cluster):
    body = "test -e started && exit; touch started; until test -e die; do sleep 0.1; done; exit 1"
    job = cluster.submit(body)
    wait_until((cluster.work / "started").exists, "the job")
    (victim,) = cluster.nodes_of(job)
    assert cluster.why(job)["runbook"] is None
    assert "Runbook" not in cluster.shell(f"resurge why {victim}").stdout

    cluster.inject(victim, "xid:95")
    cluster.await_drain(victim)
    told = cluster.shell(f"resurge why {victim}").stdout
    assert told.endswith(f"\nRunbook: {page('ecc-errors')}\n")

    (cluster.work / "die").touch()
    cluster.await_state(cluster.await_events("resubmitted")["figures"]["successor"], "COMPLETED")
    assert cluster.why(job)["runbook"] == page("ecc-errors")

    first, second = [name for name in ("n1", "n2", "n3") if name != victim][:2]
    cluster.inject(first, "xid:79")
    cluster.await_drain(first)
    cluster.inject(second, "xid:79")
    wait_until(lambda: cluster.why(second)["runbook"] == page("breaker-tripped"), "the refusal")
