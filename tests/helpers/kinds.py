"""Kinds of training state, for the loops in resuming.py.

A kind is a function that builds its objects and returns three things: its entries for `state`, a
function for one iteration, and the objects that the script holds by its own names. Each start has
another seed, so whatever a restore leaves out shows as a difference.
"""

import argparse
import array
import dataclasses
import random
from collections import Counter, OrderedDict, defaultdict, deque

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

# On tensors this small, and a busy machine, OpenMP's threads only spin while they wait.
torch.set_num_threads(1)

STEPS = 9  # of each run
KINDS, SHARDED_KINDS = {}, {}


def kind(function):
    """Register a kind of state that needs only one process."""
    KINDS[function.__name__] = function
    return function


def sharded_kind(function):
    """Register a kind of state that needs a process group."""
    SHARDED_KINDS[function.__name__] = function
    return function


def network(width=4):
    return nn.Sequential(nn.Linear(4, width), nn.Dropout(0.2), nn.Tanh(), nn.Linear(width, 4))


def random_loss(model, *shape):
    """Return a function that computes the model's loss on a random batch."""
    return lambda: model(torch.randn(*shape or (3, 4))).square().mean()


def model_kind(loop, model, optimizer=None, loss=None):
    """Return the three parts of a kind that trains one model with one optimizer."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 0.05)

    def iterate(step):
        loop.train_step(optimizer, step, loss or random_loss(model))

    return {"model": model, "optimizer": optimizer}, iterate, None


# Modules, optimizers and gradients


@kind
def tied_weights_and_statistics(loop):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model_kind(loop, model)


@kind
def two_optimizers_with_different_periods(loop):
    generator, critic = network(), network()
    slow, fast = (torch.optim.Adam(model.parameters(), 0.05) for model in (generator, critic))

    def iterate(step):
        loop.train_step(fast, step, random_loss(critic), accumulation=1)
        loop.train_step(slow, step, random_loss(nn.Sequential(generator, critic)), accumulation=4)

    return {"generator": generator, "critic": critic, "slow": slow, "fast": fast}, iterate, None


@kind
def experts_that_take_turns(loop):
    experts = nn.ModuleList(network() for _ in range(3))
    optimizer = torch.optim.SGD(experts.parameters(), 0.1, momentum=0.9)

    def iterate(step):
        loop.train_step(optimizer, step, random_loss(experts[step // 2 % 3]))

    return {"experts": experts, "optimizer": optimizer}, iterate, None


@kind
def an_optimizer_that_is_not_in_state(loop):
    model = network()
    _, iterate, _ = model_kind(loop, model, torch.optim.SGD(model.parameters(), 0.1))
    return {"model": model}, iterate, None


@kind
def manual_updates(_loop):
    weight = torch.randn(4, requires_grad=True)

    def iterate(step):
        (weight * torch.randn(4)).square().sum().backward()
        if step % 3 == 2:
            weight.data -= 0.1 * weight.grad
            weight.grad = None

    return {"weights": {"w": weight}}, iterate, weight


@kind
def a_parameter_in_no_module(loop):
    model, temperature = network(), torch.randn((), requires_grad=True)
    optimizer = torch.optim.Adam([*model.parameters(), temperature], 0.05)
    state, iterate, _ = model_kind(
        loop, model, optimizer, lambda: random_loss(model)() * temperature.exp()
    )
    return state, iterate, temperature


@kind
def lazy_layers(loop):
    return model_kind(loop, nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d()))


@kind
def sparse_parameters_and_gradients(loop):
    table = nn.Embedding(5, 4, sparse=True)
    model = nn.ParameterList([table, nn.Parameter((torch.eye(4) * torch.rand(4)).to_sparse())])

    def loss():
        return torch.sparse.mm(model[1], table(torch.randint(5, [4]))).square().mean()

    return model_kind(loop, model, torch.optim.SGD(model.parameters(), 0.1), loss)


@kind
def a_sparse_csr_buffer_that_fills_up(_loop):
    model = nn.Module()
    model.register_buffer("graph", torch.eye(STEPS).to_sparse_csr())

    def iterate(step):
        dense = model.graph.to_dense()
        dense[0, step] += torch.rand(())
        model.graph = dense.to_sparse_csr()

    return {"model": model}, iterate, None


@kind
def layers_unfrozen_in_mid_run(loop):
    model = nn.Sequential(network().requires_grad_(False), network())
    optimizer = torch.optim.Adam(model[1].parameters(), 0.05)

    def iterate(step):
        if step == 3:
            optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.1})
        loop.train_step(optimizer, step, random_loss(model))

    return {"model": model, "optimizer": optimizer}, iterate, None


@kind
def buffers_that_appear_and_grow(_loop):
    model = nn.Module()
    model.register_buffer("centre", None)
    model.register_buffer("queue", torch.randn(1))

    def iterate(_step):
        model.centre = torch.randn(2) + (0 if model.centre is None else model.centre)
        model.queue = torch.cat([model.queue, model.centre])

    return {"model": model}, iterate, None


@kind
def a_scheduler_and_a_tensor_learning_rate(loop):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.05), foreach=False)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    state, train_step, _ = model_kind(loop, model, optimizer)

    def iterate(step):
        train_step(step)
        if (step + 1) % loop.accumulation == 0:
            schedule.step()

    return state | {"schedule": schedule}, iterate, None


@kind
def text_and_lists_in_optimizer_state(loop):
    state, train_step, _ = model_kind(loop, network().bfloat16(), loss=lambda: loss())
    model, optimizer = state.values()

    def loss():
        return model(torch.randn(3, 4).bfloat16()).square().mean()

    def iterate(step):
        train_step(step)
        if own := optimizer.state.get(model[0].weight):
            own["phase"] = own.get("phase", "") + "x"
            own.setdefault("history", []).append(torch.randn(2))

    return state, iterate, None


@kind
def complex_and_float8_weights(loop):
    model = nn.Linear(4, 4, dtype=torch.complex64)
    model.register_buffer("coarse", torch.randn(4).to(torch.float8_e4m3fn))
    return model_kind(loop, model, loss=lambda: model(torch.randn(4) * 1j).abs().sum())


def a_scripted_module(loop):
    return model_kind(loop, nn.Sequential(torch.jit.trace(nn.Linear(4, 4), torch.ones(4))))


if hasattr(torch.jit, "trace"):  # the newest releases have dropped TorchScript
    kind(a_scripted_module)


@kind
def sparse_adam(loop):
    model = nn.Embedding(9, 4, sparse=True)
    optimizer = torch.optim.SparseAdam(model.parameters(), 0.1)
    return model_kind(loop, model, optimizer, lambda: model(torch.randint(9, [5])).square().sum())


class Wrapper:
    """Hides from the Checkpointer that a model is a module, as torchtitan's wrapper does."""

    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


@kind
def a_model_within_another_object(loop):
    state, iterate, _ = model_kind(loop, network())
    return state | {"model": Wrapper(state["model"])}, iterate, None


# Subclasses of Tensor


class BareWrapper(torch.Tensor):
    """A wrapper without `__tensor_flatten__`. As with torchao's, its address is 0."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, gain=1):
        self = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        self.inner, self.gain = inner, gain
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return cls(args[0].inner, args[0].gain)
        args, kwargs = tree_map_only(cls, lambda t: t.inner * t.gain, (args, kwargs or {}))
        return func(*args, **kwargs)


class Labelled(torch.Tensor):
    """A subclass with storage of its own, as torchvision's images and boxes are."""


@kind
def wrappers_of_one_shape(_loop):
    model = nn.ParameterList(nn.Parameter(BareWrapper(torch.randn(2, 2)), False) for _ in range(3))

    def iterate(step):
        model[step % 3].inner.add_(torch.randn(2, 2))
        model[step % 3].gain += 1

    return {"model": model}, iterate, None


@kind
def wrappers_of_two_tensors(loop):
    model = nn.ParameterList(TwoTensor(torch.randn(4), torch.randn(4)) for _ in range(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)

    def iterate(step):
        for parameter in model:
            parameter.grad = TwoTensor(torch.randn(4), torch.randn(4))
        optimizer.step()

    return {"model": model, "optimizer": optimizer}, iterate, None


@kind
def subclasses_made_in_mid_run(_loop):
    made, seen = {}, []

    def iterate(step):
        if made:
            seen.append([made["image"].label, made["image"].tolist(), made["pair"].b.tolist()])
        made["image"] = torch.randn(2).as_subclass(Labelled)
        made["image"].label = step
        made["pair"] = TwoTensor(torch.randn(2), torch.randn(2))

    return {"made": made, "seen": {"all": seen}}, iterate, seen


# What plain dicts hold


@dataclasses.dataclass
class Memory:
    rows: numpy.ndarray
    count: int = 0


@kind
def containers(_loop):
    held = [], deque(maxlen=3), set(), Counter(), defaultdict(list), OrderedDict(), bytearray()
    history, recent, seen, counts, lists, ordered, raw = held
    numbers, options = array.array("d"), argparse.Namespace(best=0)

    def iterate(step):
        draw = random.randrange(256)
        for sequence in (history, recent, lists[step % 2], raw, numbers):
            sequence.append(draw)
        seen.add(draw)
        counts[draw % 3] += 1
        ordered[draw % 4] = step
        ordered.move_to_end(draw % 4, last=False)
        options.best = max(options.best, draw)

    entries = dict(enumerate(held)) | {
        "nested": ({"numbers": numbers}, [options]),
        "again": history,
    }
    return {"all": entries}, iterate, (held, numbers, options)


@kind
def generators(_loop):
    seed = random.randrange(99)
    modern, legacy = numpy.random.default_rng(seed), numpy.random.RandomState(seed)
    own, torchs, draws = random.Random(seed), torch.Generator().manual_seed(seed), []

    def iterate(_step):
        draws.append(
            (modern.random(), legacy.randn(), own.gauss(0, 1), torch.rand(1, generator=torchs))
        )

    return {"all": {"generators": [modern, legacy, own, torchs], "draws": draws}}, iterate, draws


@kind
def arrays_of_all_sizes(_loop):
    small, large = numpy.random.rand(4), numpy.random.rand(STEPS, 1 << 14)
    records = numpy.zeros(1 << 17, [("reward", ">f4"), ("when", "M8[s]")])
    memory, pair = Memory(numpy.asfortranarray(large)), (large + 1, torch.randn(3))

    def iterate(step):
        for target in (small, large[step], records["reward"], memory.rows[step], pair[0], pair[1]):
            target[step % 3] += random.random()
        memory.count += 1

    entries = {"small": small, "large": large, "records": records, "memory": memory, "pair": pair}
    return {"all": entries}, iterate, dict(entries)


@kind
def views_of_one_buffer(_loop):
    buffer, table = torch.randn(STEPS, 4), numpy.random.rand(STEPS, 1 << 15)
    views = {"columns": buffer[:, :3], "buffer": buffer, "turned": buffer.T, "row": table[2]}
    views |= {"table": table, "half": table[:, ::2], "wide": buffer[0].expand(2, 4)}

    def iterate(step):
        buffer[step] += views["columns"].sum() + views["wide"].sum()
        table[2] += views["half"].sum() % 1
        views.setdefault("window", buffer[0]).add_(1)
        views["window"] = buffer[step, 1:]

    return {"views": views}, iterate, (buffer, table)


@kind
def views_made_in_mid_run(_loop):
    made = {}

    def iterate(_step):
        if not made:
            made["flat"] = torch.randn(6)
            made["tail"] = made["flat"][2:].view(2, 2).T
        made["tail"].add_(torch.randn(2, 2))

    return {"made": made}, iterate, None


@kind
def a_batch_that_is_a_slice_of_the_dataset(_loop):
    data, defaults = torch.arange(12.0).view(3, 4), {"size": [1]}
    rows = data.numpy().copy()
    ahead = {"batch": data[0], "row": rows[0], "options": defaults, "sum": 0}

    def iterate(step):
        ahead["sum"] = 2 * ahead["sum"] + ahead["batch"].sum().item() + ahead["row"].sum()
        ahead.update(batch=data[(step + 1) % 3], row=rows[(step + 1) % 3], options={"size": [step]})

    return {"ahead": ahead}, iterate, (data, rows, defaults)


@kind
def tensors_that_the_script_rebinds(_loop):
    average, best = torch.randn(3), torch.randn(3)
    entries = {"previous": best, "best": best, "average": average, "grows": torch.randn(1)}

    def iterate(_step):
        nonlocal average
        average = entries["average"] = 0.9 * average + torch.randn(3)
        entries.update(previous=best.clone(), grows=torch.cat([entries["grows"], average]))
        best.add_(average)

    return {"entries": entries}, iterate, best


class Meter:
    def __init__(self):
        self.total, self.is_warming_up = 0, True

    def add(self, amount):
        self.total += amount
        vars(self).pop("is_warming_up", None)


class Window(deque):
    seen = 0


class Ranking(dict):
    """A dict with its own `__reduce__`, and an attribute that must agree with its items."""

    def __init__(self, entries=()):
        super().__init__(entries)
        self.order = sorted(self)

    def __reduce__(self):
        return Ranking, (dict(self),)


@kind
def objects_that_refer_to_each_other(_loop):
    meter, window = Meter(), Window()
    entries = {"hooks": (meter.add,), "meter": meter, "uses": Counter(), "window": window}
    entries |= {"ranking": Ranking(), "seen": []}

    def iterate(step):
        entries["hooks"][0](random.random())
        entries["uses"][meter] += 1
        window.seen += 1
        entries["ranking"][step] = meter
        entries["ranking"].order.append(step)
        ranked = [entries["ranking"][key].total for key in entries["ranking"].order]
        entries["seen"].append([dict(vars(meter)), entries["uses"][meter], window.seen, ranked])

    return {"entries": entries}, iterate, None


class Shards:
    def __init__(self):
        self.all = [numpy.full(1 << 17, number / 3) for number in range(3)]
        self.current, self.total = self.all[0], 0

    def state_dict(self):
        return {"current": self.current, "total": self.total}

    def load_state_dict(self, saved):
        vars(self).update(saved)


@kind
def a_state_dict_that_aliases_the_dataset(_loop):
    shards = Shards()

    def iterate(step):
        shards.total, shards.current = 2 * shards.total + shards.current[0], shards.all[step % 3]

    return {"shards": shards}, iterate, shards.all


# Loaders. Each function returns another, which gives an epoch's loader.


def mesh(*shape):
    names = ("replicas", "shards")[-len(shape or [0]) :]
    return dist.init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp1(model, **options):
    from torch.distributed.fsdp import FullyShardedDataParallel

    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


@sharded_kind
def ddp_without_sync(loop):
    model = nn.parallel.DistributedDataParallel(network(), find_unused_parameters=True)
    optimizer = torch.optim.AdamW(model.parameters(), 0.05)

    def iterate(step):
        model.require_backward_grad_sync = (step + 1) % loop.accumulation == 0
        loop.train_step(optimizer, step, random_loss(model))

    return {"model": model, "optimizer": optimizer}, iterate, None


@sharded_kind
def different_weights_on_each_rank(loop):
    return model_kind(loop, network(4 + dist.get_rank()))


@sharded_kind
def fsdp2(loop):
    from torch.distributed.fsdp import fully_shard

    return model_kind(loop, fully_shard(network(5), mesh=mesh()))


@sharded_kind
def fsdp2_without_sync(loop):
    state, train_step, _ = fsdp2(loop)

    def iterate(step):
        state["model"].set_requires_gradient_sync((step + 1) % loop.accumulation == 0)
        train_step(step)

    return state, iterate, None


@sharded_kind
def fsdp1_with_flat_parameters(loop):
    return model_kind(loop, fsdp1(nn.Sequential(fsdp1(network(5)), nn.BatchNorm1d(4))))


@sharded_kind
def fsdp1_with_original_parameters(loop):
    model = network(4)
    model[3].weight = model[0].weight
    return model_kind(loop, fsdp1(model, use_orig_params=True))


@sharded_kind
def sequence_parallel_with_partial_gradients(loop):
    from torch.distributed.tensor import Shard, parallel

    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 8), nn.Linear(8, 4))
    plan = {
        "0": parallel.SequenceParallel(),
        "1": parallel.ColwiseParallel(input_layouts=Shard(1)),
        "2": parallel.RowwiseParallel(output_layouts=Shard(1)),
    }
    parallel.parallelize_module(model, mesh(), plan)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, foreach=False)
    return model_kind(loop, model, optimizer, random_loss(model, 2, 2, 4))


@sharded_kind
def replicas_that_drift_apart(_loop):
    from torch.distributed.tensor import Partial, Replicate

    own_mesh, tensors = mesh(), {}
    tensors["replicated"] = DTensor.from_local(torch.zeros(3), own_mesh, [Replicate()])

    def iterate(step):
        tensors["replicated"].to_local().add_(1 if step < 3 else dist.get_rank() + step)
        partial = DTensor.from_local(torch.randn(3) + dist.get_rank(), own_mesh, [Partial()])
        tensors["sum"] = tensors["sum"] + partial if "sum" in tensors else partial

    return {"tensors": tensors}, iterate, tensors["replicated"]
