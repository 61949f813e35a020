"""Takes a run back to an earlier checkpoint, for `resurge ckpt rollback`."""

from pathlib import Path

from ckpt.runs import identity
from ckpt.runs.job_context import CurrentRun
from ckpt.runs.record import RunRecord
from ckpt.storage import directory, rollbacks
from ckpt.storage.commit import DirectoryInUse, live_launcher
from ckpt.storage.copying import Progress, find_run_directory, link_as_step, sole_writer
from ckpt.storage.directory import Checkpoint, CorruptCheckpoint
from ckpt.storage.io import BlockReader
from slurm_hooks.core.errors import ResurgeError
from slurm_hooks.core.events import Kind, one_line
from slurm_hooks.core.log import log
from slurm_hooks.core.payloads import CheckpointInfo
from slurm_hooks.slurm.client import Slurm


def roll_back(
    path: Path, label: str, current: CurrentRun, progress: Progress
) -> tuple[Checkpoint, list[Path]]:
    """Make a checkpoint the newest step. Return the newest, and those that were quarantined."""
    root, slurm = find_run_directory(path).resolve(), current.slurm
    if _is_repeat(root, label, current):
        log.warning("an earlier attempt of this run has made that rollback, so nothing changes")
        return directory.steps(root)[0], []
    _require_no_launcher(root, slurm)
    try:
        with sole_writer(root):  # verifying may take minutes, in which a queued job may start
            target = _find(root, label)
        manifest = directory.read_manifest(target.path)
        manifest.require_step(target.step)
        if target.step is not None:
            BlockReader(target.path, manifest).verify(progress(manifest.size))
        _require_no_launcher(root, slurm)
        with sole_writer(root) as writer:
            step, moved = manifest.step, []
            if _find(root, label).step is None:  # only a step is resumed from
                same = [entry for entry in directory.steps(root) if entry.step == step]
                link_as_step(writer, target.path, manifest, progress)
                moved = [writer.quarantine(entry.path, "abandoned") for entry in same]
            moved += writer.roll_back(rollbacks.Rollback(label, step, current.attempt))
            writer.prune(rotate=False)
            _record(root, step)
            return directory.steps(root)[0], moved
    except DirectoryInUse as error:
        raise _in_use(root, error.holder) from None
    except CorruptCheckpoint as error:
        raise ResurgeError(f"{root / label} is corrupt ({error}); choose another step") from None


def _is_repeat(root: Path, label: str, current: CurrentRun) -> bool:
    """Return whether the command is in a batch script, which has run it in an earlier attempt."""
    if not (now := current.attempt):
        return False
    jobs = {now.job, *current.history().jobs}
    attempts = (r.attempt for r in rollbacks.read_log(root) if r.name == label and not r.call)
    return any(attempt and attempt != now and attempt.job in jobs for attempt in attempts)


def _find(root: Path, label: str) -> Checkpoint:
    found = directory.checkpoints(root)
    if target := next((entry for entry in found if entry.label == label), None):
        return target
    labels = ", ".join(dict.fromkeys(entry.label for entry in found))
    raise ResurgeError(f"{root} has no checkpoint called {label!r}; it has {labels}")


def _require_no_launcher(root: Path, slurm: Slurm) -> None:
    """Refuse while a run is between two sets of workers, as it would go on from its memory."""
    if job := identity.running_owner_job(root, slurm):
        raise ResurgeError(
            f"job {job.handle} is training in {root}; stop it with `scontrol requeuehold "
            f"{job.handle}`, roll back, and then run `scontrol release {job.handle}`"
        )
    if pid := live_launcher(root):
        raise _in_use(root, f"`resurge run`, process {pid},")


def _in_use(root: Path, holder: str) -> ResurgeError:
    return ResurgeError(f"{holder} is saving to {root}; stop it first, and then roll back")


def _record(root: Path, step: int) -> None:
    """Tell the record of the run that saved here last, which `status` and `resume` go by."""
    where = one_line(str(root))
    try:
        # A run that has finished, or that ran outside Slurm, has left no owner file.
        owner = identity.owner_record(root)
        uses = [
            (event.time, event.attempt, record)
            for record in ([owner] if owner else RunRecord.all_in(Path.cwd()))
            for event in record.history().all(Kind.SAVED, Kind.RESTORED)
            if event.attempt and event.payload(CheckpointInfo).directory == where
        ]
        if uses:
            _, attempt, record = max(uses, key=lambda use: use[0])
            reason = f"`resurge ckpt rollback` took the run back to step {step}"
            info = CheckpointInfo(step, where, by_hand=1)
            record.append(Kind.RESTORED, attempt, reason, None, [info])
    except OSError as error:
        log.warning("the run's record will show the rollback only at its next start: %s", error)
