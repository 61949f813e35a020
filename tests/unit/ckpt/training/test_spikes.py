"""Loss spikes: what counts as one, what the run keeps, and what it decides."""

import inspect
import itertools
import math
import random
import shutil
from functools import partial

import pytest
import torch
import torch.distributed as dist
from ranks import on_ranks
from torch import nn
from training import names

from ckpt.training.spikes import policy
from ckpt.training.spikes.detector import SpikeDetector
from ckpt.training.spikes.policy import Abilities, SkipPlan, Spike, Verdict, decide, find_odd_rank
from resurge import Checkpointer, GlobalBatches, ResurgeError

ABLE = Abilities(oldest_step=0, can_move_up=True)


def alarms(losses):
    detector = SpikeDetector()
    return [step for step, loss in enumerate(losses, 1) if detector.observe(loss)]


def language_model_losses(steps):
    """Train on the characters of real text, in small batches, with a warm-up and a drop."""
    torch.manual_seed(0)
    text = torch.tensor(list(inspect.getsource(inspect).encode("ascii", "ignore")))
    model = nn.Sequential(
        nn.Embedding(128, 8), nn.Flatten(), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 128)
    )
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(steps):
        optimizer.param_groups[0]["lr"] = 0.01 * min(step / 300, 1) * (0.1 if step > 6000 else 1)
        starts = torch.randint(len(text) - 40, (2,)).tolist()
        windows = torch.cat([text[start : start + 36].unfold(0, 5, 1) for start in starts])
        optimizer.zero_grad()
        (loss := nn.functional.cross_entropy(model(windows[:, :4]), windows[:, 4])).backward()
        optimizer.step()
        yield loss.item()


def test_ten_thousand_steps_of_a_small_language_model_raise_no_alarm_but_a_spike_does(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # on a busy machine, threads would mostly wait for each other
    losses = list(language_model_losses(10_000))
    assert sum(losses[-100:]) < sum(losses[:100]) / 1.5
    assert alarms(losses) == []
    losses[7000] += 8
    assert alarms(losses) == [7001]


@pytest.mark.parametrize(
    "loss",
    [
        lambda step, rng: 2.5 + 8 * math.exp(-step / 200) + rng.gauss(0, 0.03),
        lambda step, rng: rng.lognormvariate(0, 0.7) / (1 + step / 100),
        lambda step, rng: rng.gauss(-3, 0.3),
        lambda step, rng: (1, 4)[step % 2] + rng.gauss(0, 0.1),
        lambda step, rng: 1 + step / 1000 + rng.gauss(0, 0.01),
        lambda step, rng: 0.0,
    ],
    ids=["smooth", "heavy tails", "negative", "two tasks", "rising", "constant"],
)
def test_other_healthy_curves_raise_no_alarm(loss):
    rng = random.Random(0)
    assert alarms(loss(step, rng) for step in range(10_000)) == []


def test_a_spike_is_reported_once_and_hides_no_later_one():
    rng = random.Random(0)
    losses = [3 + rng.gauss(0, 0.03) for _ in range(1000)]
    losses[200:205], losses[400], losses[600:603] = [1.8e13] * 5, 6, [math.nan] * 3
    assert alarms(losses) == [201, 401, 601]


def train_through(folder, losses):
    with Checkpointer(folder, {}, every=10, keep=2) as checkpointer:
        for loss in losses[checkpointer.restore() :]:
            checkpointer.step(loss)


def test_the_last_checkpoint_before_a_spike_is_kept_until_the_loss_recovers(folder, caplog):
    losses = [1.0] * 50 + [1.8e13] * 60 + [1.0] * 100
    train_through(folder, losses[:70])
    train_through(folder, losses[:100])  # the estimate and the spike are in the checkpoint
    assert names(folder) == ["step_100", "step_40", "step_90"]
    assert caplog.text.count("loss of rank 0 is 1.8e+13 at step 51, against 1 before") == 1
    train_through(folder, losses)
    assert names(folder) == ["step_200", "step_210"]


def spike_on_rank_1(folder):
    with Checkpointer(folder, {}, every=10, keep=2) as checkpointer:
        for step in range(1, 151):
            dist.barrier()
            checkpointer.step(9.0 if step > 44 and dist.get_rank() == 1 else 1.0)


def test_a_spike_on_any_rank_counts(folder):
    on_ranks(2, spike_on_rank_1, folder)
    assert names(folder) == ["step_140", "step_150", "step_40"]


def test_without_a_launcher_the_script_exits_to_go_back(folder):
    def attempt():
        trained = {"batches": []}
        with Checkpointer(folder, {"t": trained}, every=10, on_spike="skip") as checkpointer:
            for step in range(checkpointer.restore(), 50):
                if not checkpointer.should_skip:
                    trained["batches"].append(step)
                checkpointer.step(99.0 if trained["batches"][-1] == 40 else 1.0)
        return trained["batches"]

    for _ in ("the replay", "the trial"):
        with pytest.raises(SystemExit, match="75"):
            attempt()
    assert attempt() == [*range(40), *range(41, 50)]
    assert "step_40.abandoned" in names(folder)


def batches_of(steps):
    order = GlobalBatches(60, batch_size=1, micro_batch_size=1)
    return (order.at(step)[0].indices[0] for step in steps)


def meet_bad_gradient(folder, batch, name=None, crash_at=None, **options):
    """Train for 45 steps, in which that batch spoils the later losses. Return the batches."""
    trained = {"batches": []}
    with Checkpointer(folder, {"t": trained}, every=30, on_spike="skip", **options) as checkpointer:
        for step in range(checkpointer.restore(name), 45):
            if step == crash_at:
                raise KeyboardInterrupt
            trained["batches"] += batches_of([step])
            checkpointer.step(99.0 if batch in trained["batches"][:-1] else 1.0)
    return trained["batches"]


def test_a_checkpoint_from_within_a_trial_keeps_that_trials_skip_once_it_has_proved_right(folder):
    expected = list(batches_of(range(46)))
    attempt = partial(meet_bad_gradient, folder, expected.pop(38), keep_every=39)
    for _ in ("the replay", "the trial without batch 40", "the trial without batch 39"):
        with pytest.raises(SystemExit, match="75"):
            attempt()
    with pytest.raises(KeyboardInterrupt):
        attempt(crash_at=42)
    assert attempt() == expected


def test_the_first_batch_after_a_scripts_rollback_can_be_left_out(folder, monkeypatch):
    expected = list(batches_of(range(46)))
    meet_bad_gradient(folder, None)
    monkeypatch.setattr("sys.argv", ["train.py"])
    attempt = partial(meet_bad_gradient, folder, expected.pop(30), "step_30")
    for _ in ("the replay", "the trial without batch 32", "the trial without batch 31"):
        with pytest.raises(SystemExit, match="75"):
            attempt()
        monkeypatch.setattr("ckpt.training.load.rollback._used_names", set())  # a new process
    assert attempt() == expected


def test_a_new_run_in_an_emptied_directory_leaves_out_no_batch_of_the_old_one(folder):
    expected = list(batches_of(range(45)))
    for _ in ("the replay", "the trial without batch 40", "the trial without batch 39"):
        with pytest.raises(SystemExit, match="75"):
            meet_bad_gradient(folder, expected[38])
    with pytest.raises(KeyboardInterrupt):
        meet_bad_gradient(folder, expected[38], crash_at=44)
    for checkpoint in folder.glob("step_*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(KeyboardInterrupt):
        meet_bad_gradient(folder, None, crash_at=35)
    assert meet_bad_gradient(folder, None) == expected


def test_the_mirror_does_not_bring_back_a_step_from_after_the_spike(folder):
    with pytest.raises(SystemExit, match="75"):
        meet_bad_gradient(folder, next(batches_of([29])), keep_every=20)
    # As if the mirror lagged, and still had a step that the directory had rotated away
    shutil.move(folder / "step_30.abandoned", "mirror/step_30")
    with Checkpointer(folder, {"t": {"batches": []}}, mirror="mirror") as checkpointer:
        assert checkpointer.restore() == 20


def spoil_weight(folder, losses, *, at):
    """Make the weight NaN in step `at`, whose loss does not show that yet."""
    model = nn.Linear(1, 1)
    with Checkpointer(folder, {"model": model}, every=10, on_spike="skip") as checkpointer:
        for step in range(checkpointer.restore() + 1, len(losses) + 1):
            if step == at:
                model.weight.data.fill_(math.nan)
            checkpointer.step(losses[step - 1] if step <= at else math.nan)


def test_a_spike_that_was_trained_through_does_not_make_a_later_nan_fatal(folder):
    losses = [1.0] * 25 + [99.0] + [1.0] * 130
    for _ in ("the spike, which the script cannot leave out", "the NaN"):
        with pytest.raises(SystemExit, match="75"):
            spoil_weight(folder, losses, at=150)
    assert max(names(folder)) == "step_140"


def test_nan_in_the_last_step_is_not_blamed_on_the_disk(folder):
    with pytest.raises(ResurgeError, match=r"^model.weight is not finite at step 15"):
        spoil_weight(folder, [1.0] * 15, at=15)


def test_bad_use_is_refused(folder):
    with pytest.raises(ResurgeError, match='must be "warn" or "skip"'):
        Checkpointer(folder, {}, on_spike=True)
    with (
        pytest.raises(ResurgeError, match=r"call step\(\) to end it"),
        Checkpointer(folder, {}) as checkpointer,
    ):
        checkpointer._runtime.spikes.skip_list.skips = [policy.Skip(1, 1, moves_up=False)]
        while checkpointer.should_skip:
            pass


def test_a_spike_that_no_skip_removes_is_trained_through_with_nothing_left_out():
    plan, decisions = SkipPlan(), []
    for _ in range(9):
        decisions.append(decide(plan, 100, Spike(100, 0, 9, 1), ABLE))
        plan = decisions[-1].plan
    assert [each.verdict for each in decisions] == [Verdict.GO_BACK] * 8 + [Verdict.WARN]
    assert [each.plan.skips_in_force for each in decisions[-2:]] == [(), ()]


def test_going_back_has_a_budget_and_needs_a_checkpoint():
    plan = SkipPlan()
    for step in itertools.count(100, 10):
        verdict, plan, reason = decide(plan, step, Spike(step, 0, 9, 1), ABLE)
        if verdict is Verdict.WARN:
            break
        plan = decide(plan, step, None, ABLE).plan
    assert step == 200 and "10 spikes in 1,000 steps" in reason
    assert decide(plan, 1200, Spike(1200, 0, 9, 1), ABLE).verdict is Verdict.GO_BACK
    assert "raise keep=" in decide(SkipPlan(), 9, Spike(9, 0, 9, 1), Abilities(8)).reason


def test_only_a_rank_that_differs_first_alone_and_beyond_the_noise_is_named():
    def odd_rank(*changes):
        first = [{step: [2.0, 5.0] for step in (1, 2, 3)} for _ in range(3)]
        for rank, step, column, value in changes:
            first[rank][step][column] = value
        found = find_odd_rank(first, [dict.fromkeys((1, 2, 3), (2.0, 5.0))] * 3)
        return found and found[0]

    spread = [(rank, 3, 0, None) for rank in range(3)]
    assert odd_rank((1, 2, 1, 1e30), *spread) == 1
    assert odd_rank(*spread) is None
    assert odd_rank((0, 1, 0, 2.06), (2, 2, 0, 2.3), (1, 3, 0, 50.0)) == 1


def diverge(folder, ranks):
    torch.manual_seed(0)
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))
    warnings = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ckpt.training.heartbeat.log.warning", lambda _, text: warnings.append(text))
        with Checkpointer(folder, {"model": model if ranks == 2 else model.module}) as checkpointer:
            checkpointer.save()
            checkpointer.wait()
            if dist.get_rank() == 1:
                model.module.weight.data[0, 0] += 1e-6
            checkpointer.step()
    return warnings


@pytest.mark.parametrize(
    ("ranks", "who"), [(3, "the odd one is on rank 1, against 2"), (2, "with no majority")]
)
def test_weights_that_diverge_are_reported_with_the_odd_rank(folder, ranks, who):
    (warning,) = on_ranks(ranks, diverge, folder, ranks)[0]
    assert "replicas of model.weight have diverged" in warning and who in warning
