"""Whatever a script puts into `state` is restored as it was, and native DCP reads it."""

import gc
import math
import shutil
import weakref
from pathlib import Path

import numpy
import psutil
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver
from torch.utils._pytree import tree_map
from training import assert_identical, copy_of, needs_cuda, restored_step, stock_load

from ckpt.storage.directory import read_manifest
from ckpt.training.save import plan
from resurge import Checkpointer, ResurgeError

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.uint16, torch.complex64, torch.bool),
]


@st.composite
def tensors(draw):
    """Draw a tensor with any bits at all, NaNs among them, in any order in memory."""
    dtype, shape = draw(st.sampled_from(DTYPES)), draw(st.lists(st.integers(0, 7), max_size=3))
    bits = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    size = [2 * math.prod(shape) * dtype.itemsize + 8]
    raw = torch.randint(2 if dtype is torch.bool else 256, size, generator=bits, dtype=torch.uint8)
    flat = raw.view(dtype)[:: draw(st.integers(1, 2))][: math.prod(shape)]
    return flat.view(shape).permute(draw(st.permutations(range(len(shape)))))


values = st.none() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


def states(keys, least):
    def branches(children):
        dictionaries = st.dictionaries(keys, children, min_size=least, max_size=4)
        return dictionaries | st.lists(children, max_size=3) | st.tuples(children, children)

    return st.dictionaries(
        keys, st.recursive(tensors() | values, branches, max_leaves=8), max_size=4
    )


def comparable(tree):
    def plain(leaf):
        if not torch.is_tensor(leaf):
            return type(leaf), leaf
        dense = torch.empty(leaf.numel(), dtype=leaf.dtype).copy_(leaf.flatten())
        return leaf.dtype, leaf.shape, dense.view(torch.uint8).tolist()

    return tree_map(plain, tree)


generated = settings(max_examples=60, suppress_health_check=list(HealthCheck))


@pytest.fixture
def save(folder, monkeypatch):
    monkeypatch.setattr(plan, "MAX_CHUNK_BYTES", 100)  # so that small tensors are split too

    def save(state):
        shutil.rmtree(folder, ignore_errors=True)
        Checkpointer(folder, {"state": state}).close()

    return save


@generated
@given(state=states(st.text("a.1", max_size=3) | st.integers(0, 2), least=0))
def test_generated_states_are_restored(folder, save, state):
    save(state)
    restored_step(folder, {"state": (loaded := {})})
    assert comparable(loaded) == comparable(state)


@generated
@given(state=states(st.text("abc", min_size=1, max_size=3), least=1))
def test_native_dcp_loads_generated_states(folder, save, state):
    """DCP cannot hold empty dicts, or keys that read alike."""
    save(state)
    blank = tree_map(lambda leaf: torch.zeros_like(leaf) if torch.is_tensor(leaf) else 0, state)
    dcp.load(loaded := {"state": blank}, checkpoint_id=folder / "step_0")
    assert comparable(loaded["state"]) == comparable(state)


def language_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(600, 512), nn.Linear(512, 512), nn.Linear(512, 600))
    model[2].weight = model[0].weight
    model.bfloat16()
    adam = torch.optim.AdamW(model[0].parameters())
    sgd = torch.optim.SGD([*model[1].parameters(), model[2].bias], momentum=0.9)
    decay = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 0.9**step)
    average = torch.optim.swa_utils.AveragedModel(model)
    compiled = torch.compile(model, backend="aot_eager")
    return {"model": compiled, "adam": adam, "sgd": sgd, "decay": decay, "average": average}


def train_language_model(folder, seed, steps):
    state = language_model(seed)
    sgd_step = torch.compile(state["sgd"].step, backend="aot_eager")
    with Checkpointer(folder, state, every=1) as checkpointer:
        for _ in range(checkpointer.restore(), steps):
            state["model"].zero_grad()
            state["model"](torch.randint(600, [4])).float().logsumexp(1).mean().backward()
            state["adam"].step()
            sgd_step()
            state["decay"].step()
            state["average"].update_parameters(state["model"])
            checkpointer.step()
    assert state["model"]._orig_mod[2].weight is state["model"]._orig_mod[0].weight
    return copy_of({name: state[name] for name in ("model", "adam", "sgd", "average")})


def test_a_compiled_bf16_model_with_tied_weights_and_two_optimizers(folder):
    expected = train_language_model("expected", 0, 4)
    train_language_model(folder, 0, 2)
    assert_identical(train_language_model(folder, 1, 4), expected)
    native = stock_load(folder / "step_4")["model"]
    assert_identical(native["2.weight"], expected["model"]["_orig_mod.0.weight"])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_optimizer_state_stays_on_the_cpu_in_fp32_beside_bf16_weights(folder, device):
    def state():
        model = nn.Linear(3, 3, bias=False, dtype=torch.bfloat16, device=device)
        return {"model": model, "sgd": torch.optim.SGD(model.parameters())}

    saved, loaded = state(), state()
    saved["sgd"].state[saved["model"].weight]["master"] = torch.rand(3, 3)
    Checkpointer(folder, saved).close()
    restored_step(folder, loaded)
    assert_identical(copy_of(loaded), copy_of(saved))


@pytest.mark.skipif(psutil.virtual_memory().total < 12 << 30, reason="needs 12 GiB of memory")
@pytest.mark.slow
def test_a_tensor_over_4_gib(folder):
    rows = torch.arange(65).view(-1, 1)
    Checkpointer(folder, {"state": {"table": rows.expand(-1, 1 << 23)}}).close()
    restored_step(folder, {"state": (loaded := {})})
    shutil.rmtree(folder)
    assert loaded["table"].nbytes > 4 << 30
    assert all(row.eq(number).all() for number, row in enumerate(loaded["table"]))
    del loaded
    gc.collect()  # or this process keeps it, which slows each of its forks


def test_many_tensors_make_few_files(folder):
    Checkpointer(folder, {"state": {n: torch.full([1 << 14], n) for n in range(600)}}).close()
    assert len(list(Path(folder, "step_0").iterdir())) < 12


def test_a_buffer_may_have_another_shape_only_if_its_module_adapts(folder):
    saved = {"adapts": PerChannelMinMaxObserver(), "fixed": nn.BatchNorm1d(3, affine=False)}
    saved["adapts"](torch.rand(4, 2))
    Checkpointer(folder, saved).close()
    restored_step(folder, {"adapts": (loaded := PerChannelMinMaxObserver())})
    assert_identical(loaded.state_dict(), saved["adapts"].state_dict())
    with pytest.raises(ResurgeError, match="size mismatch for running_mean"):
        restored_step(folder, {"fixed": nn.BatchNorm1d(2, affine=False)})


def test_a_restore_in_mid_run_leaves_the_dataset_alone(folder):
    rows, tensors = numpy.arange(4.0).reshape(4, 1), torch.arange(4.0).view(4, 1)
    ahead = {"row": None, "tensor": None}
    with Checkpointer(folder, {"ahead": ahead}) as checkpointer:
        for step in range(4):
            ahead.update(row=rows[step], tensor=tensors[step])
            checkpointer.step()
            if step == 1:
                checkpointer.save("best")
        checkpointer.restore("best")
    assert ahead["row"].item() == ahead["tensor"].item() == 1
    assert rows.flatten().tolist() == tensors.flatten().tolist() == [0, 1, 2, 3]


def test_a_large_array_is_stored_once_as_a_tensor_wherever_it_lies(folder):
    ring, other = numpy.random.rand(2, 1 << 18)
    Checkpointer(folder, {"replay": {"ring": ring, "pair": (other.copy(), 1)}}).close()
    assert read_manifest(folder / "step_0").size < 2.1 * ring.nbytes
    assert_identical(stock_load(folder / "step_0")["replay"]["ring"], torch.from_numpy(ring))


def test_a_save_keeps_no_tensor_alive(folder):
    entries = {"average": torch.ones(3)}
    gc.disable()
    try:
        with Checkpointer(folder, {"entries": entries}, every=1) as checkpointer:
            checkpointer.step()
            checkpointer.wait()
            first, entries["average"] = weakref.ref(entries["average"]), torch.zeros(3)
            assert first() is None
    finally:
        gc.enable()
