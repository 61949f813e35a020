"""Words each cause of an inexact resume, with the line that mends it."""

import re
from collections.abc import Sequence

import msgspec

from resurge.resume_test.trace import Api, Kind, Variable, Variables


class Cause(msgspec.Struct, frozen=True):
    """Names a likely cause, and says what to do about it."""

    name: str  # the script's own, if it has one
    problem: str
    fix: str


NONDETERMINISTIC = Cause(
    "nondeterminism",
    "no generator is unseeded, so a GPU's kernels, threads or the clock decide the result",
    "for this test, call torch.use_deterministic_algorithms(True), and export "
    "CUBLAS_WORKSPACE_CONFIG=:4096:8",
)
_GLOBAL_RNGS = {  # the functions that seed each, get its state and set it
    "random RNG": ("random.seed", "random.getstate", "random.setstate"),
    "numpy.random RNG": ("numpy.random.seed", "numpy.random.get_state", "numpy.random.set_state"),
    "torch RNG": ("torch.manual_seed", "torch.get_rng_state", "torch.set_rng_state"),
    "torch.cuda RNG": ("torch.manual_seed", "torch.cuda.get_rng_state", "torch.cuda.set_rng_state"),
}


def restores_rngs(api: Api) -> bool:
    """Return whether Resurge restores the global RNGs, so that a change is the script's doing."""
    return api is not Api.MONITOR


def unseeded(name: str, variable: Variable) -> Cause:
    """Describe a generator that starts differently each time."""
    if variable.kind is Kind.GLOBAL_RNG:
        fix = f"call {_GLOBAL_RNGS[name][0]}(0) at the top of the script"
        return Cause(name, f"the {name} has no fixed seed", fix)
    return Cause(name, f"{_subject(name, variable)} has no fixed seed", "create it with a seed")


def wrong_step(found: int, expected: int, api: Api) -> Cause:
    """Describe a run that goes on from another step than it saved."""
    fix = "keep the checkpoint directory's name the same from one start to the next"
    if api is Api.MONITOR:
        fix = "load the newest checkpoint at the start, and count on from the step that it holds"
    return Cause("step", f"the script went on with step {found}, not with step {expected}", fix)


def lost_variable(name: str, variable: Variable, api: Api, others: Sequence[str] = ()) -> Cause:
    """Describe a variable that has another value after a resume. `others` could be to blame too."""
    subject = _subject(name, variable)
    if variable.is_saved:
        return Cause(
            name,
            f"{subject} is in the Checkpointer's state, but differs all the same",
            "change it only before checkpointer.step(), and do not reset it after restore()",
        )
    also = "".join(f", nor is `{other}`" for other in others)
    return Cause(name, f"{subject} is not restored{also}", _how_to_save(name, variable, api))


def fetched_ahead(names: Sequence[str], api: Api) -> Cause:
    """Describe an input of the model, and what came with it, that the step before has left."""
    listed = " and ".join(f"`{name}`" for name in names)
    keep = f"save {listed} in the checkpoint"
    if api is Api.CHECKPOINTER:
        keep = f'keep {listed} in a dict, and add "ahead": ahead to the Checkpointer\'s state'
    return Cause(
        names[0],
        f"`{names[0]}` carries the model's input over from the step before, as a prefetched batch "
        "or a hidden state does, and is not restored",
        f"fetch each batch at the start of the step that trains on it; or {keep}",
    )


def rebuilt(names: Sequence[str]) -> Cause:
    """Describe data that is constant in training, but differs from one start to the next."""
    return Cause(
        names[0],
        f"the resumed script has built {' and '.join(f'`{name}`' for name in names)} differently",
        "build data before the restore, with a fixed seed, and sort any set or directory listing",
    )


def lost_position(loaders: Sequence[str], variables: Variables, api: Api) -> Cause:
    """Describe data that does not go on where it stopped."""
    name = next((n for n in loaders if variables[n].type_name.endswith("Loader")), loaders[0])
    fix = {
        Api.CHECKPOINTER: "loop with `for epoch in checkpointer.epochs(count)` and "
        f"`for index, batch in checkpointer.batches({name})`",
        Api.CALLBACK: "let its order depend only on the seed and the epoch",
        Api.MONITOR: "save the epoch and the number of batches done in it, and skip those after a "
        "resume; or use torchdata's StatefulDataLoader, and save its state_dict()",
    }
    return Cause(name, f"the sampler's position in `{name}` is not restored", fix[api])


def lost_rngs(names: Sequence[str], api: Api) -> Cause:
    """Describe global RNGs that are elsewhere in their streams after a resume."""
    subject = f"the {' and the '.join(names)}"
    if restores_rngs(api):
        problem = f"the script seeds or draws from {subject} after the restore"
        fix = "move what happens once per start, such as seeding or an evaluation, before it"
    else:
        problem = f"the script does not restore {subject}"
        calls = (_GLOBAL_RNGS[name][1:] for name in names)
        fix = "; ".join(f"save each rank's {get}(), and load it with {put}()" for get, put in calls)
    return Cause(names[0], problem, fix)


def unknown(others: Sequence[str], has_other_batch: bool, ranks: int) -> Cause:
    """Describe a difference for which none of the variables that move is to blame."""
    problem = "no variable that changes in training was lost"
    if others:
        problem += f"; these differ as the step begins: {', '.join(others)}"
    fix = "look for gradients left from earlier steps, and for state inside a library or a hook"
    if has_other_batch:
        fix = "let the batch depend only on the step, or loop with checkpointer.batches(loader)"
    elif ranks > 2:
        fix += "; with DDP, run one backward pass before the restore, so that it orders its buckets"
    return Cause("unknown", problem, fix)


def _subject(name: str, variable: Variable) -> str:
    return f"`{name}` ({variable.type_name})"


def _how_to_save(name: str, variable: Variable, api: Api) -> str:
    key = re.findall(r"\w+", name)[-1]
    if api is Api.CALLBACK:
        return (
            "make it a buffer of the model, or keep it in a callback with state_dict() and "
            "load_state_dict() (Lightning) or in an ExportableState (Trainer)"
        )
    if api is Api.MONITOR:
        if variable.kind is Kind.STATEFUL:
            return f'save "{key}": {name}.state_dict(), and load it with {name}.load_state_dict()'
        return f"save `{name}` in the checkpoint, and set it again from there"
    if variable.can_be_entry:
        return f'add "{key}": {name} to the Checkpointer\'s state'
    if variable.kind is Kind.GENERATOR:
        return f'add "{key}": {{"{key}": {name}}} to the Checkpointer\'s state'
    if owner := name.rpartition(".")[0]:
        return (
            f"in a module, make it a buffer; or else have state_dict() and load_state_dict() of "
            f"`{owner}` cover it, and put `{owner}` in the Checkpointer's state"
        )
    return (
        f'keep it in a dict, as progress["{key}"], and add "progress": progress to the '
        "Checkpointer's state"
    )
