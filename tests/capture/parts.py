"""Parts of models, losses, hooks and data, and whole examples composed from them by a seed.

Nothing here uses sgnstats. Each part declares what it does to separability and to state.
"""

import copy
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import data as torch_data
from torch.utils.checkpoint import checkpoint
from torch_geometric import nn as graph_nn
from torch_geometric.data import Batch, Data

from tests.capture.zoo import Net
from tests.device import DEVICE

N_FEATURES = 6
N_OUTPUTS = 3
OUTLIER = 300.0  # the target of a rare example
ROWS = ("rows",)
GRAPHS = ("nodes", "graphs")
SINGLE_SLOTS = ("stem", "criterion", "dataset", "sampler")


@dataclass(frozen=True, kw_only=True)
class Part:
    name: str
    slot: str
    make: Callable
    is_plain: bool = False  # drawn as background, and not as one of the awkward parts
    tasks: tuple[str, ...] = ROWS + GRAPHS
    # "rows": it mixes the rows of a forward pass, which on one graph are the same for any batch.
    couples: str = ""  # or "always"
    state: str = ""  # "written", or "read" if a later pass depends on what was written
    scaling: str = ""  # of a term of the loss: "mean", "sum" or "prior"
    tags: tuple[str, ...] = ()


PARTS: dict[str, Part] = {}


def add(slot, name, make, **traits):
    PARTS[name] = Part(name=name, slot=slot, make=make, **traits)


def part(slot, **traits):
    def register(make):
        add(slot, make.__name__.replace("_", " "), make, **traits)
        return make

    return register


@dataclass(frozen=True, kw_only=True)
class Recipe:
    seed: int
    task: str
    names: tuple[str, ...]
    n_examples: int
    width: int
    batch_size: int
    accumulate: int
    n_draws: int
    is_near_perfect: bool
    interruption: type[BaseException] | None

    @property
    def parts(self):
        return [PARTS[name] for name in self.names]

    def in_slot(self, slot):
        return [part for part in self.parts if part.slot == slot]

    def has(self, tag):
        return any(tag in part.tags for part in self.parts)

    @property
    def is_stateful(self):
        return any(part.state for part in self.parts)

    @property
    def scalings(self):
        return {part.scaling for part in self.parts if part.scaling}

    @property
    def is_summed(self):
        return self.scalings == {"sum"}

    @property
    def obstacles(self):
        """Why the expected batch gradient is not the scaled full-data gradient."""
        couplings = ("always",) if self.task == "nodes" else ("always", "rows")
        names = [part.name for part in self.parts if part.couples in couplings]
        if self.accumulate > 1:  # a later micro-batch sees what an earlier one wrote
            names += [part.name for part in self.parts if part.state == "read"]
        if "sum" in self.scalings and not self.is_summed:
            names.append("neither a mean nor a sum")
        return names


# Randomness


class Script:
    """The sides on which an oracle's coins fall. Further tosses give 0, and are noted."""

    def __init__(self):
        self.start(())

    def start(self, sides):
        self.sides = list(sides)
        self.n_tosses = 0

    def toss(self):
        if self.n_tosses == len(self.sides):
            self.sides.append(0)
        self.n_tosses += 1
        return self.sides[self.n_tosses - 1]


# name: (make the generator, draw from it a number that is below 1/2 half of the time)
GENERATORS = {
    "dropout": (lambda: None, lambda _: F.dropout(torch.ones((), device=DEVICE), 0.5)),
    "numpy's global": (lambda: None, lambda _: np.random.random()),  # noqa: NPY002
    "Python's global": (lambda: None, lambda _: random.random()),
    "own torch": (lambda: torch.Generator().manual_seed(1), lambda g: torch.rand((), generator=g)),
    "own numpy": (lambda: np.random.default_rng(1), lambda g: g.random()),
    "own RandomState": (lambda: np.random.RandomState(1), lambda g: g.rand()),
    "own Python": (lambda: random.Random(1), lambda g: g.random()),
}


class Coin:
    """Fair, and tossed with one of the generators unless a script says how it falls."""

    def __init__(self, kit, generator=None):
        names = list(GENERATORS)
        make, self.draw = GENERATORS[generator or names[kit.recipe.seed % len(names)]]
        self.generator = make()
        self.script = kit.script

    def __call__(self):
        return self.script.toss() if self.script else self.draw(self.generator) > 0.5


# Stems take the features to the hidden width.


def adapted(n_inputs, width):
    return Net(
        lambda m, x: (m.base(x) + m.up(m.down(x))).tanh(),
        base=nn.Linear(n_inputs, width).requires_grad_(False),
        down=nn.Linear(n_inputs, 2, bias=False),
        up=nn.Linear(2, width, bias=False),
    )


def dense(n_inputs, width):
    return nn.Sequential(nn.Linear(n_inputs, width), nn.Tanh())


@part("stem", is_plain=True, tasks=ROWS)
def linear_stem(kit):
    return dense(N_FEATURES, kit.width)


@part("stem", is_plain=True, tasks=ROWS)
def convolution(kit):
    return nn.Sequential(
        nn.Unflatten(1, (1, N_FEATURES)), nn.Conv1d(1, 2, 3), nn.Flatten(), dense(8, kit.width)
    )


@part("stem", is_plain=True, tasks=ROWS)
def embedding(kit):
    def run(m, x):
        tokens = (x > 0).long() + (x > 1).long() + 3 * torch.arange(N_FEATURES, device=x.device)
        return m.table(tokens).mean(1)

    return Net(run, table=nn.Embedding(3 * N_FEATURES, kit.width))


@part("stem", tasks=ROWS)
def reentrant_adapter_stem(kit):
    def run(m, x):
        return checkpoint(m.block, x.requires_grad_(), use_reentrant=True)

    return Net(run, block=adapted(N_FEATURES, kit.width))


@part("stem", tasks=ROWS)
def derivative_in_forward(kit):
    def run(m, x):
        field = m.block(x.requires_grad_())
        (slope,) = torch.autograd.grad(field.sum(), x, create_graph=True)
        return field + slope[:, :1].tanh()

    return Net(run, block=dense(N_FEATURES, kit.width))


@part("stem", is_plain=True, tasks=GRAPHS)
def weighted_gcn(kit):
    return Net(
        lambda m, x, edges, weights: m.conv(x, edges, weights).tanh(),
        conv=graph_nn.GCNConv(N_FEATURES, kit.width),
    )


@part("stem", is_plain=True, tasks=GRAPHS)
def sage(kit):
    return Net(
        lambda m, x, edges, _: m.conv(x, edges).tanh(),
        conv=graph_nn.SAGEConv(N_FEATURES, kit.width),
    )


@part("stem", tasks=GRAPHS, couples="rows")
def maximum_degree(kit):
    def run(m, x, edges, _):
        return (m.conv(x, edges) / edges[1].bincount().max().item()).tanh()

    return Net(run, conv=graph_nn.GINConv(nn.Linear(N_FEATURES, kit.width)))


# Layers keep the width.


def square(kit):
    return dense(kit.width, kit.width)


def checkpointed(kit, *, block, reentrant):
    return Net(
        lambda m, h: checkpoint(m.block, h, use_reentrant=reentrant),
        block=block(kit.width, kit.width),
    )


add("layer", "linear", square, is_plain=True)
add("layer", "residual", lambda kit: Net(lambda m, h: h + m.a(h), a=square(kit)), is_plain=True)
add("layer", "layer norm", lambda kit: nn.LayerNorm(kit.width), is_plain=True)
add("layer", "leaky ReLU", lambda kit: nn.LeakyReLU(0.2), is_plain=True)
add("layer", "frozen", lambda kit: square(kit).requires_grad_(False), is_plain=True)
add("layer", "adapter", lambda kit: adapted(kit.width, kit.width), is_plain=True)
add("layer", "checkpoint", partial(checkpointed, block=dense, reentrant=False))
add("layer", "reentrant checkpoint", partial(checkpointed, block=dense, reentrant=True))
add("layer", "checkpointed adapter", partial(checkpointed, block=adapted, reentrant=False))
add("layer", "reentrant adapter", partial(checkpointed, block=adapted, reentrant=True))


@part("layer")
def complex_weights(kit):
    return Net(
        lambda m, h: torch.fft.irfft(torch.fft.rfft(h) * m.filter),
        filter=nn.Parameter(torch.randn(kit.width // 2 + 1, dtype=torch.complex64)),
    )


@part("layer", couples="rows", state="written", tags=("needs two",))
def batch_norm(kit):
    return nn.BatchNorm1d(kit.width)


@part("layer")
def batch_norm_in_evaluation(kit):
    layer = nn.BatchNorm1d(kit.width).eval()
    layer.running_var.uniform_(0.5, 2)
    return layer


@part("layer", tasks=ROWS, couples="rows")
def branch_on_large_batches(kit):
    return Net(lambda m, h: h / 2 if len(h) > 24 else h)


@part("layer", tasks=ROWS, couples="rows")
def branch_on_small_batches(kit):
    size = kit.recipe.batch_size
    return Net(lambda m, h: h / 2 if len(h) <= size else h)


@part("layer", tasks=ROWS)
def branch_on_a_lone_example(kit):
    return Net(lambda m, h: h / 2 if len(h) == 1 else h)


def layer_drop(kit, *, generator):
    return Net(lambda m, h: h + m.a(h) * float(m.coin()), a=square(kit), coin=Coin(kit, generator))


for _name in GENERATORS:
    _make = partial(layer_drop, generator=_name)
    add("layer", f"layer drop, {_name}", _make, couples="always", tags=("random",))


# State


def _count_in_attribute(m):
    m.store += 1
    return m.store


def _count_in_item(m, key=0):
    m.store[key] += 1
    return float(m.store[key])


def _count_in_object(m):
    m.store.count += 1
    return m.store.count


def _count_by_length(m):
    m.store.append(len(m.store))
    return len(m.store)


def _count_on_parameter(m):
    m.a[0].weight.uses = getattr(m.a[0].weight, "uses", 2) + 1
    return m.a[0].weight.uses


# name: (make the store, advance it and return the count)
COUNTERS = {
    "an attribute": (lambda: 2, _count_in_attribute),
    "a dict": (lambda: {"steps": 2}, partial(_count_in_item, key="steps")),
    "an array": (lambda: np.full(3, 2.0), _count_in_item),
    "a tensor": (lambda: torch.full((3,), 2.0), _count_in_item),
    "a deque": (lambda: deque([0, 1]), _count_by_length),
    "an object": (lambda: SimpleNamespace(count=2), _count_in_object),
    "a parameter's attribute": (lambda: None, _count_on_parameter),
}


def annealed(kit, *, store, advance):
    return Net(lambda m, h: h + m.a(h) * (3 / advance(m)), a=square(kit), store=store())


for _name, (_store, _advance) in COUNTERS.items():
    _make = partial(annealed, store=_store, advance=_advance)
    add("layer", f"counter in {_name}", _make, state="read")


@part("layer", state="written")
def recent_activations(kit):
    def run(m, h):
        m.recent.append(h.detach().abs().mean())
        return h

    return Net(run, recent=deque([torch.ones(())], maxlen=3))


@part("layer", state="read")
def reassigned_buffer(kit):
    def run(m, h):
        centred = h - m.centre
        m.centre = (m.centre + h.detach().mean(0)) / 2
        return centred

    layer = Net(run)
    layer.register_buffer("centre", torch.randn(kit.width))
    return layer


@part("layer", state="read")
def spectral_norm_by_hook(kit):
    return nn.utils.spectral_norm(nn.Linear(kit.width, kit.width))


@part("layer", state="read")
def spectral_norm_by_parametrization(kit):
    layer = nn.utils.parametrizations.spectral_norm(nn.Linear(kit.width, kit.width))
    for vector in layer.buffers():  # away from the power iteration's fixed point
        vector.copy_(F.normalize(torch.randn_like(vector), dim=0))
    return layer


def with_teacher(kit, *, rebinds):
    def run(m, h):
        with torch.no_grad():
            for student, teacher in zip(m.a.parameters(), m.teacher.parameters(), strict=True):
                if rebinds:
                    teacher.data = 0.8 * teacher.data + 0.2 * student.data
                else:
                    teacher.lerp_(student, 0.2)
            target = m.teacher(h)
        return m.a(h) + target

    return Net(run, a=square(kit), teacher=square(kit).requires_grad_(False))


add("layer", "EMA teacher, rebound", partial(with_teacher, rebinds=True), state="read")
add("layer", "EMA teacher, in place", partial(with_teacher, rebinds=False), state="read")


# Changes to the backward pass


def clamped(gradient, limit):
    return gradient if gradient.is_complex() else gradient.clamp(-limit, limit)


def dropped_if_large(gradient, limit):
    return gradient * (gradient.abs().max() <= limit)


class ChangesGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h, change):
        ctx.change = change
        return h.clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.change(gradient), None


def in_function(kit, *, limit, change=clamped):
    limited = partial(change, limit=limit * kit.gradient_scale)
    return Net(lambda m, h: ChangesGradient.apply(h, limited))


def on_activation(kit, *, limit):
    limited = partial(clamped, limit=limit * kit.gradient_scale)

    def run(m, h):
        h = h.clone()
        if h.requires_grad:
            h.register_hook(limited)
        return h

    return Net(run)


def on_parameters(kit, *, limit):
    for parameter in trainable(kit.model):
        parameter.register_hook(partial(clamped, limit=10 * limit * kit.gradient_scale))


def on_accumulated(kit, *, limit):
    bound = 10 * limit * kit.gradient_scale

    def hook(parameter):
        parameter.grad.clamp_(-bound, bound)

    kit.model.head.weight.register_post_accumulate_grad_hook(hook)


for _slot, _name, _make in [
    ("layer", "clamp in a Function", in_function),
    ("layer", "clamp on an activation", on_activation),
    ("hook", "clamp on parameters", on_parameters),
    ("hook", "clamp on .grad", on_accumulated),
]:
    add(_slot, _name, partial(_make, limit=0.005), couples="always")
    add(_slot, f"rare {_name}", partial(_make, limit=0.2), couples="always", tags=("outliers",))
_make = partial(in_function, limit=0.2, change=dropped_if_large)
add("layer", "rare spikes dropped in a Function", _make, couples="always", tags=("outliers",))


@part("layer")
def gradient_reversal(kit):
    return Net(lambda m, h: ChangesGradient.apply(h, torch.neg))


# A loss is a criterion plus any number of terms.


def criterion(kit, *, stock, **options):
    return stock(**options)


for _scaling in ("mean", "sum"):
    _make = partial(criterion, stock=nn.MSELoss, reduction=_scaling)
    add("criterion", f"{_scaling} of squares", _make, is_plain=True, scaling=_scaling)
    _make = partial(criterion, stock=nn.CrossEntropyLoss, reduction=_scaling)
    _traits = {"is_plain": True, "scaling": _scaling, "tags": ("classes",)}
    add("criterion", f"{_scaling} of cross-entropies", _make, **_traits)


@part("criterion", is_plain=True, scaling="mean")
def hand_written_mean(kit):
    return lambda output, target: (output - target).square().sum() / len(output) / N_OUTPUTS


@part("criterion", scaling="sum")
def hand_written_sum(kit):
    return lambda output, target: (output - target).square().sum()


@part("criterion", scaling="mean", couples="always", tags=("classes",))
def class_weights(kit):
    return nn.CrossEntropyLoss(torch.tensor([1.0, 2.0, 4.0], dtype=kit.dtype, device=kit.device))


@part("term", scaling="prior")
def decay_that_names_the_model(kit):
    model = kit.model
    return lambda output, target: 0.1 * model.head.weight.square().sum()


@part("term", scaling="prior")
def decay_over_a_list(kit):
    decayed = [parameter for parameter in trainable(kit.model) if parameter.ndim > 1]
    return lambda output, target: 0.05 * sum(parameter.square().sum() for parameter in decayed)


@part("term", scaling="prior")
def large_prior(kit):
    weight = kit.model.head.weight
    return lambda output, target: 100 * weight.square().sum()


@part("term", scaling="mean")
def learnt_temperature(kit):
    model = kit.model
    model.log_scale = nn.Parameter(torch.tensor(-1.0, dtype=kit.dtype, device=kit.device))
    return lambda output, target: output.square().mean() * model.log_scale.exp()


@part("term", scaling="sum")
def small_summed_penalty(kit):
    return lambda output, target: 3e-5 * output.square().sum()


@part("term", tasks=ROWS, scaling="mean", state="written")
def penalty_on_a_kept_activation(kit):
    def keep(module, inputs):
        module.kept = inputs[0]

    head = kit.model.head
    head.register_forward_pre_hook(keep)
    return lambda output, target: 0.1 * head.kept.square().mean()


def is_rare(target):
    return target[:, 0] > OUTLIER / 2


@part("term", scaling="mean", couples="always", tags=("outliers",))
def count_by_nonzero(kit):
    return lambda output, target: output.square().mean() / (1 + len(is_rare(target).nonzero()))


@part("term", scaling="mean", couples="always", tags=("outliers",))
def second_task_on_rare_examples(kit):
    def term(output, target):
        labelled = output[is_rare(target)]
        return (labelled - 10).square().mean() if len(labelled) else 0

    return term


@part("term", scaling="mean", couples="always")
def weight_by_the_batch_size(kit):
    return lambda output, target: output.square().mean() * (0.5 if len(output) < 20 else 1)


@part("term", scaling="mean", couples="always", tags=("outliers", "random"))
def coin_on_rare_batches(kit):
    coin = Coin(kit)
    return lambda output, target: output.mean() * (5 if is_rare(target).any() and coin() else 0)


@part("term", scaling="mean", couples="always", state="read", tags=("outliers",))
def counter_on_rare_batches(kit):
    seen = {"spikes": 1}

    def term(output, target):
        if is_rare(target).any():
            seen["spikes"] += 1
        return output.square().mean() * seen["spikes"]

    return term


@part("term", scaling="mean", state="read")
def warm_up_in_a_closure(kit):
    step = 2

    def term(output, target):
        nonlocal step
        step += 1
        return output.square().mean() * 3 / step

    return term


# Data sets


class Rows(torch_data.Dataset):
    def __init__(self, kit):
        self.x = kit.x
        self.y = kit.y

    def __len__(self):
        return len(self.x)

    def __getitem__(self, i):
        return self.x[i], self.y[i]


class CountsReads(Rows):
    def __init__(self, kit):
        super().__init__(kit)
        self.reads = np.zeros(len(self.x))

    def __getitem__(self, i):
        self.reads[i] += 1
        return super().__getitem__(i)


class ScalesInBulk(Rows):
    """A loader prefers ``__getitems__``, which here differs from ``__getitem__``."""

    def __getitems__(self, ids):
        return [(2 * self.x[i], self.y[i]) for i in ids]


class CentresInBulk(Rows):
    def __getitems__(self, ids):
        return list(zip(self.x[ids] - self.x[ids].mean(0), self.y[ids], strict=True))


class FlipsBatches(Rows):
    def __init__(self, kit):
        super().__init__(kit)
        self.coin = Coin(kit)

    def __getitems__(self, ids):
        sign = -1 if self.coin() else 1
        return [(sign * self.x[i], self.y[i]) for i in ids]


class FlipsTwoExamples(Rows):
    def __init__(self, kit):
        super().__init__(kit)
        self.coin = Coin(kit)

    def __getitem__(self, i):
        sign = -1 if i in (10, 20) and self.coin() else 1
        return sign * self.x[i], self.y[i]


add("dataset", "tensors", lambda kit: (kit.x, kit.y), is_plain=True, tasks=ROWS)
add("dataset", "data set", Rows, is_plain=True, tasks=ROWS)
add("dataset", "data set that counts reads", CountsReads, tasks=ROWS, state="written")
add("dataset", "__getitems__ that scales", ScalesInBulk, tasks=ROWS)
add("dataset", "__getitems__ that centres", CentresInBulk, tasks=ROWS, couples="always")
_traits = {"tasks": ROWS, "couples": "always", "tags": ("random",)}
add("dataset", "random __getitems__", FlipsBatches, **_traits)
add("dataset", "two random examples", FlipsTwoExamples, **_traits)


def random_graph(x, n_edges, **fields):
    edges = torch.randint(len(x), (2, n_edges))
    return Data(x=x, edge_index=edges, edge_weight=torch.rand(n_edges).to(x.dtype), **fields)


@part("dataset", is_plain=True, tasks=("nodes",))
def one_graph(kit):
    is_trained = torch.zeros(len(kit.x), dtype=torch.bool)
    is_trained[most_of(len(kit.x))] = True
    return random_graph(kit.x, 3 * len(kit.x), y=kit.y, train_mask=is_trained)


@part("dataset", is_plain=True, tasks=("graphs",))
def list_of_graphs(kit):
    return [
        random_graph(kit.x.roll(-i, 0)[: 3 + i % 3], 4 + i % 5, y=kit.y[i : i + 1])
        for i in range(len(kit.x))
    ]


# Samplers, as the arguments of a DataLoader. Each law shows in the indices of a batch.


def most_of(n):
    return [i for i in range(n) if i % 4 != 3]


def rising_weights(n):
    return torch.linspace(0.1, 1, n) ** 3


class FirstHalf(torch_data.RandomSampler):
    def __iter__(self):
        return (i // 2 for i in super().__iter__())


class Wrapper(torch_data.DistributedSampler):
    """Deals out what another sampler yields, as frameworks do under DDP."""

    def __init__(self, inner):
        super().__init__(range(len(inner)), num_replicas=2, rank=0, shuffle=False)
        self.inner = inner

    def __iter__(self):
        drawn = list(self.inner)
        return (drawn[i] for i in super().__iter__())


class LengthGroups(torch_data.Sampler):
    """Batches of similar examples, shuffled by a count of epochs. The index stands for length."""

    def __init__(self, n, size):
        self.n = n
        self.size = size
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        rng = np.random.default_rng(self.epoch)
        order = np.argsort(np.arange(self.n) + rng.normal(0, 4, self.n))
        return iter(rng.permutation(order.reshape(-1, self.size)).tolist())


class Poisson(torch_data.Sampler):
    def __init__(self, n, size):
        self.n = n
        self.size = size
        self.rng = np.random.default_rng(2)

    def __iter__(self):
        for _ in range(self.n // self.size):
            yield np.flatnonzero(self.rng.random(self.n) < self.size / self.n).tolist()


def add_sampler(name, make, **traits):
    add("sampler", name, lambda kit: {"sampler": make(len(kit.x))}, tasks=ROWS, **traits)


def add_batch_sampler(name, make, *tags):
    def arguments(kit):
        return {"batch_sampler": make(len(kit.x), kit.recipe.batch_size)}

    add("sampler", name, arguments, tasks=ROWS, couples="always", tags=("whole batches", *tags))


def weighted(n, *, replacement):
    n_samples = n if replacement else n // 2
    return torch_data.WeightedRandomSampler(rising_weights(n), n_samples, replacement)


def shuffled(n, **options):
    return torch_data.RandomSampler(range(n), generator=torch.Generator().manual_seed(3), **options)


add("sampler", "no loader", lambda kit: None, is_plain=True)
add_sampler("shuffled", shuffled, is_plain=True)
add_sampler("with replacement", partial(shuffled, replacement=True))
add_sampler("subset", lambda n: torch_data.SubsetRandomSampler(most_of(n)), tags=("subset",))
add_sampler("leading part", lambda n: shuffled(3 * n // 4), tags=("leading part",))
add_sampler("weighted", partial(weighted, replacement=True), couples="always")
add_sampler("weighted, no replacement", partial(weighted, replacement=False), couples="always")
add_sampler("sampler subclass", lambda n: FirstHalf(range(n)), couples="always")
add_sampler("sampler wrapper", lambda n: Wrapper(weighted(n, replacement=True)), couples="always")
add_batch_sampler("length groups", LengthGroups)
add_batch_sampler("Poisson", Poisson, "ragged")


# Composition


class Fault(Exception):
    """An error in the user's code."""


# (examples, width). Many examples of a wide model suit the factored path.
SIZES = [(48, 8), (48, 64), (96, 24), (480, 8), (720, 96)]
# Several coins would give too many outcomes to list.
CLASHES = [("classes", "outliers"), ("needs two", "ragged"), ("random", "random")]


def _fits(candidate, chosen):
    if candidate in chosen:
        return False
    if candidate.slot in SINGLE_SLOTS and any(part.slot == candidate.slot for part in chosen):
        return False
    tags = {tag for part in chosen for tag in part.tags}
    pairs = CLASHES + [pair[::-1] for pair in CLASHES]
    return not any(mine in candidate.tags and other in tags for mine, other in pairs)


def recipe_of(seed):
    """A plain background with up to five awkward parts. One alone tempts the fast paths most."""
    rng = random.Random(seed)
    task = rng.choices(["rows", "nodes", "graphs"], [88, 7, 5])[0]
    available = [part for part in PARTS.values() if task in part.tasks]
    chosen = []

    def choose(candidates):
        fitting = [part for part in candidates if _fits(part, chosen)]
        if fitting:
            chosen.append(rng.choice(fitting))

    for _ in range(rng.choices(range(6), [18, 36, 22, 12, 7, 5])[0]):
        choose(part for part in available if not part.is_plain)
    for slot in (*SINGLE_SLOTS, *["layer"] * rng.randint(0, 2)):
        choose(part for part in available if part.is_plain and part.slot == slot)
    rng.shuffle(chosen)
    tags = {tag for part in chosen for tag in part.tags}
    is_costly = task == "graphs" or "random" in tags or any(part.state for part in chosen)
    n_examples, width = rng.choice(SIZES)
    return Recipe(
        seed=seed,
        task=task,
        names=tuple(part.name for part in chosen),
        n_examples=48 if task == "graphs" else n_examples,
        width=width,
        batch_size=rng.choice([8, 12, 16]),
        accumulate=2 if rng.random() < 0.15 and "whole batches" not in tags else 1,
        n_draws=40 if is_costly else rng.choice([40, 80, 120]),
        is_near_perfect=rng.random() < 0.15 and "classes" not in tags and task == "rows",
        interruption=rng.choices([None, Fault, KeyboardInterrupt], [6, 1, 1])[0],
    )


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


class OnRows(nn.Module):
    def __init__(self, stem, layers, head):
        super().__init__()
        self.stem = stem
        self.layers = layers
        self.head = head

    def forward(self, x):
        return self.head(self.layers(self.stem(x)))


class OnNodes(OnRows):
    def forward(self, x, edge_index, edge_weight=None):
        return self.head(self.layers(self.stem(x, edge_index, edge_weight)))


class OnGraphs(OnRows):
    def forward(self, x, edge_index, batch, edge_weight=None):
        nodes = self.layers(self.stem(x, edge_index, edge_weight))
        return self.head(graph_nn.global_mean_pool(nodes, batch))


@dataclass(kw_only=True)
class Example:
    recipe: Recipe
    model: nn.Module
    loss_fn: Callable
    dataset: object
    loader: torch_data.DataLoader | None

    @property
    def data(self):
        return self.dataset if self.loader is None else self.loader

    @property
    def population(self):
        n = self.recipe.n_examples
        if self.recipe.task == "nodes" or self.recipe.has("subset"):
            return most_of(n)
        return list(range(3 * n // 4 if self.recipe.has("leading part") else n))

    def batches(self):
        """The indices of training's batches, epoch after epoch."""
        if self.loader is None:
            sampler = torch_data.SubsetRandomSampler(self.population)
            epoch = torch_data.BatchSampler(sampler, self.recipe.batch_size, drop_last=True)
        else:
            epoch = self.loader.batch_sampler
        while True:
            yield from epoch

    def loss(self, ids):
        model = self.model
        data = self.dataset
        device = model.head.weight.device
        if self.recipe.task == "nodes":
            data = copy.copy(data).to(device)
            return self.loss_fn(model(data.x, data.edge_index, data.edge_weight)[ids], data.y[ids])
        if self.recipe.task == "graphs":
            union = Batch.from_data_list([data[i] for i in ids]).to(device)
            output = model(union.x, union.edge_index, union.batch, union.edge_weight)
            return self.loss_fn(output, union.y)
        if isinstance(data, tuple):
            x, y = (tensor[ids] for tensor in data)
        elif hasattr(data, "__getitems__"):
            x, y = torch_data.default_collate(data.__getitems__(ids))
        else:
            x, y = torch_data.default_collate([data[i] for i in ids])
        return self.loss_fn(model(x.to(device)), y.to(device))

    def backward(self, ids, accumulate, adds=False):
        """Add a batch's gradient to ``.grad``. Micro-batches are averaged, or added for a sum."""
        if not ids:
            return
        for micro_batch in np.split(np.array(ids), accumulate):
            loss = self.loss(micro_batch.tolist())
            (loss if adds or self.recipe.is_summed else loss / accumulate).backward()


def _model(kit):
    """Initialised in float32, so that it holds the same numbers in either type."""
    recipe = kit.recipe
    torch.default_generator.manual_seed(recipe.seed)
    model = {"rows": OnRows, "nodes": OnNodes, "graphs": OnGraphs}[recipe.task](
        recipe.in_slot("stem")[0].make(kit),
        nn.Sequential(*(part.make(kit) for part in recipe.in_slot("layer"))),
        nn.Linear(kit.width, N_OUTPUTS),
    )
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() or tensor.is_complex():
            tensor.data = tensor.data.to(torch.promote_types(tensor.dtype, kit.dtype))
    return model.to(kit.device)


def _kit(recipe, dtype, script):
    """What a part may know while it is made."""
    is_summed = recipe.in_slot("criterion")[0].scaling == "sum"
    return SimpleNamespace(
        recipe=recipe,
        width=recipe.width,
        dtype=dtype,
        device=torch.device("cpu") if script else DEVICE,  # an oracle stays on the host
        script=script,
        gradient_scale=N_OUTPUTS * recipe.batch_size if is_summed else 1,
    )


@lru_cache(maxsize=1)
def _features_and_targets(recipe):
    n = recipe.n_examples
    generator = torch.Generator().manual_seed(recipe.seed)
    x = torch.randn(n, N_FEATURES, generator=generator)
    if recipe.has("classes"):
        return x, torch.randint(N_OUTPUTS, (n,), generator=generator)
    y = torch.randn(n, N_OUTPUTS, generator=generator)
    if recipe.is_near_perfect:
        y = _model(_kit(recipe, torch.float32, Script()))(x.clone()).detach() + 1e-3 * y
    if recipe.has("outliers"):  # at even indices in the first half, which every sampler reaches
        y[2 * torch.randperm(n // 4, generator=generator)[: 1 + n // 100], 0] = OUTLIER
    return x, y


def _loss_fn(kit):
    base = kit.recipe.in_slot("criterion")[0].make(kit)
    terms = [part.make(kit) for part in kit.recipe.in_slot("term")]
    if not terms:
        return base
    return lambda output, target: base(output, target) + sum(term(output, target) for term in terms)


def _loader(kit, dataset):
    arguments = kit.recipe.in_slot("sampler")[0].make(kit)
    if arguments is None:
        return None
    if "sampler" in arguments:
        arguments |= {"batch_size": kit.recipe.batch_size, "drop_last": True}
    if isinstance(dataset, tuple):
        dataset = torch_data.TensorDataset(*dataset)
    return torch_data.DataLoader(dataset, **arguments)


def build(recipe, dtype=torch.float32, script=None):
    """A new example that shares nothing with any other. Reseeds torch's global generator."""
    kit = _kit(recipe, dtype, script)
    x, y = _features_and_targets(recipe)
    kit.x = x.to(dtype, copy=True)
    kit.y = y.to(dtype, copy=True) if y.is_floating_point() else y.clone()
    kit.model = _model(kit)
    loss_fn = _loss_fn(kit)
    for hook in recipe.in_slot("hook"):
        hook.make(kit)
    dataset = recipe.in_slot("dataset")[0].make(kit)
    loader = _loader(kit, dataset)
    return Example(recipe=recipe, model=kit.model, loss_fn=loss_fn, dataset=dataset, loader=loader)
