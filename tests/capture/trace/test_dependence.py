"""Each dependence rule is sound: change example j, and no entry without bit j moves.

A case is an expression, run with the examples along the first, the second and the last axis. Every
axis has the same length, so that a rule which mistakes one for another gives wrong bits and not an
error. The bits are recorded on one batch and must hold on others too, as the analysis claims.
"""

from collections import defaultdict
from contextlib import suppress
from functools import cache
from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from sgnstats.capture.trace import dependence, separability
from sgnstats.capture.trace.separability import Separability, bit
from sgnstats.capture.trace.tape import Tape, describe
from tests.standin import twins

pytestmark = pytest.mark.filterwarnings(
    "ignore:indexing with dtype torch.uint8", "ignore:The reduce argument of torch.scatter"
)

N = 4
EXAMPLE_AXES = (0, 1, -1)
N_BATCHES = 4
aten = torch.ops.aten


@pytest.fixture(scope="module", autouse=True)
def _kernels_of_accelerators():
    with twins.registered(twins.KERNELS):
        yield


def follow(run, owners, structure):
    """Run under a tape. Returns the bits of each result and the operators that read the batch.

    The bits are None if the analysis counts the examples as coupled, which is always sound.
    """
    analysis = Separability(N, owners, structure)
    operators = set()
    coupling = []

    def observe(call):
        operators.add(describe(call.op).name)
        if analysis.observe(call) is None:
            coupling.append(call)

    with Tape([tensor for tensor, _ in owners], observe).recording():
        results = run()
    return None if coupling else [analysis.of(result) for result in results], operators


# The tensors that a case may name


@cache
def draw(seed):
    """One batch. Any axis of each tensor can serve as that of the examples."""
    generator = torch.Generator().manual_seed(seed)
    dimensions = {"vector": 1, "x": 2, "y": 2, "cube": 3, "image": 4, "volume": 5}
    batch = {name: torch.randn([N] * d, generator=generator) for name, d in dimensions.items()}
    batch["labels"] = torch.randint(N, (N,), generator=generator)
    batch["index"] = torch.randint(N, (N, N), generator=generator)
    batch["pixel_labels"] = torch.randint(N, (N, N, N), generator=generator)
    batch["mask"] = torch.rand(N, N, generator=generator) < 0.5
    batch["flags"] = torch.rand(N, generator=generator) < 0.5
    return batch


def in_inference_mode(function, *args):
    """Here composite operators reach the tape whole, and not as their parts."""
    with torch.inference_mode():
        return function(*args)


def assigned(tensor, place, values):
    tensor = tensor.clone()
    tensor[place] = values
    return tensor


def lstm(sequence, state=None, weight=None, **options):
    """The outputs and last states. Every call builds the same weights."""
    layer = nn.LSTM(N, N, device="meta", **options)
    numbers = FIXED["volume"].flatten() / 4
    weights = {name: numbers[: p.numel()].view(p.shape) for name, p in layer.named_parameters()}
    if weight is not None:
        weights["weight_ih_l0"] = weight.reshape(4 * N, N)
    output, (hidden, cell) = torch.func.functional_call(layer, weights, (sequence, state))
    return output, hidden, cell


def whole(name, *args):
    """An operator that is one only on Apple's GPUs."""
    operator = getattr(aten, name).default
    with twins.registered({operator: twins.WHOLE[operator]}):
        return operator(*args)


def dropped(values):
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return torch.native_dropout(values, 0.3, True)


def stack(kernel, steps, hidden, cell, *, first=False, weight=None, sizes=()):
    """The outputs and last states of a GPU's recurrent layer. Without a ``cell`` it is a GRU."""
    n_gates = N * (3 if cell is None else 4)
    matrix = FIXED["volume"].view(-1, N)[:n_gates] / 4
    weights = [matrix if weight is None else weight.reshape(-1, N), matrix, *matrix.T[:2]]
    weights = [part.contiguous() for part in weights]
    if kernel == "mps":
        return aten._lstm_mps(steps, [hidden, cell], weights, True, 1, 0, False, False, first)[:3]
    layer = hidden, cell, twins.GRU if cell is None else twins.LSTM, N
    settings = 1, first, 0, False, False, sizes, None
    if kernel == "miopen":
        return aten.miopen_rnn(steps, weights, 4, *layer, *settings)[:3]
    return aten._cudnn_rnn(steps, weights, 4, None, *layer, 0, *settings)[:3]


FIXED = draw(100)
# Links between the N * N nodes of N graphs. Those in row i stay within graph i.
EDGES = FIXED["index"] + N * torch.arange(N)[:, None]
NAMES = {
    "torch": torch,
    "F": F,
    "aten": aten,
    "in_inference_mode": in_inference_mode,
    "assigned": assigned,
    "lstm": lstm,
    "whole": whole,
    "dropped": dropped,
    "stack": stack,
    "edges": EDGES,
    "recorded_vector": draw(0)["vector"].clone(),
    "order": torch.tensor([2, 0, 3, 1]),
    "repeats": torch.tensor([1, 1, 0, 3]),
    "keep": torch.tensor([True, False, True, True]),
    "scale": FIXED["vector"].abs(),
    **{f"fixed_{name}": tensor for name, tensor in FIXED.items()},
}


def forms(template, **choices):
    """``template`` with every combination of the choices, which are separated by "|"."""
    combinations = product(*(text.split("|") for text in choices.values()))
    return [template.format(**dict(zip(choices, c, strict=True))) for c in combinations]


DIMS = "0|1|-1|-3"
SEVERAL_DIMS = f"{DIMS}|(0, 2)|(-1, 1)|None"
BOTH = "False|True"

ENTRYWISE = [
    *forms(
        "F.{f}(x)",
        f="gelu|elu|celu|silu|mish|softplus|hardtanh|hardswish|hardsigmoid|hardshrink|softshrink|"
        "leaky_relu|logsigmoid",
    ),
    *forms("F.{f}(x.clone(), inplace=True)", f="elu|celu|silu|mish|hardswish|leaky_relu"),
    *forms(
        "x.clone().{f}({other})",
        f="eq|ne|lt|le|gt|ge|eq_|ne_|lt_|le_|gt_|ge_|floor_divide|floor_divide_|copy_|add_|max|min",
        other="y|y.T|vector",
    ),
    *forms(
        "in_inference_mode(aten.__{f}__, mask.clone(), {other})",
        f="and|or|xor|iand|ior",
        other="mask.T|flags[:, None]",
    ),
    *forms("cube.clone().{f}(1)", f="tril|triu|tril_|triu_"),
    *forms("F.prelu(cube, {slope})", slope="scale|vector|vector[:1]"),
    *forms(
        "x.clone().{f}({mask}, {value})",
        f="masked_fill|masked_fill_",
        mask="mask|flags|keep",
        value="0.5|y[0, 0]",
    ),
    *forms("torch.where({mask}, x, {other})", mask="mask|flags|keep", other="0.5|y|vector"),
    *forms("assigned(x, {place}, {values})", place="0|(..., 0)|slice(1, 3)", values="vector|0.5"),
    "in_inference_mode(torch.where, vector <= recorded_vector)",  # true throughout when recorded
    "aten.log_sigmoid_forward(x)",
    "F.threshold(x.clone(), 0.1, 2.0, inplace=True)",
    "dropped(x)",
    "x.double()",
    "x.T.contiguous()",
    "x.clone().fill_(y[0, 0])",
    "x.clone().zero_()",
    "fixed_x.clone().copy_(vector)",
    "torch.add(x, y, out=torch.empty(4, 4))",
]
ALONG_AXES = [
    *forms(
        "torch.{f}(cube, dim={dim}, keepdim={keepdim})",
        f="sum|mean|nansum|var|std|var_mean|std_mean|linalg.vector_norm",
        dim=SEVERAL_DIMS,
        keepdim=BOTH,
    ),
    *forms(
        "cube.{f}({dim}, keepdim={keepdim})",
        f="amax|amin|argmax|argmin|prod|logsumexp|median|max|min",
        dim=DIMS,
        keepdim=BOTH,
    ),
    *forms("cube.{f}({dim})", f="sum|amax|amin", dim="()|(0, 2)|(-1, 1)"),
    *forms("{x}.{f}()", x="cube|cube[0]", f="sum|mean|amax|argmax|argmin|prod|median|max|min"),
    *forms("aten.norm.ScalarOpt_dim(cube, 2, {dim}, {keepdim})", dim="[0]|[-1]|[]", keepdim=BOTH),
    *forms("(cube > 0.7).any({dim})", dim=f"{SEVERAL_DIMS}|()"),
    *forms("(cube < 0.7).all({dim})", dim=f"{SEVERAL_DIMS}|()"),
    *forms(
        "cube.clone().{f}({dim})",
        f="softmax|log_softmax|cumsum|cumprod|cumsum_|cumprod_|sort",
        dim=DIMS,
    ),
    *forms("{f}(cube, {dim})", f="aten._safe_softmax|F.glu", dim=DIMS),
    *forms("cube.topk({k}, {dim})", k="1|4", dim=DIMS),
    *forms("torch.cumsum(x, {dim}, out=torch.empty(4, 4))", dim="0|1"),
    *forms("torch.sort(x, {dim}, out=(fixed_x.clone(), fixed_index.clone()))", dim="0|1"),
    "cube.sort()",
    "cube.sort(stable=True, descending=True, dim=0)",
    "cube.topk(2)",
    "F.glu(cube)",
    "x[0, 0].sum(0)",
]
LAYER_NORMS = [
    *forms(
        "torch.native_layer_norm(cube, {shape}, 1e-5)",
        shape="[4], None, None|[4, 4], fixed_x, fixed_y|[4, 4, 4], None, None|[4], vector, None|"
        "[4], None, x[0]",
    ),
    *forms(
        "in_inference_mode(aten._fused_rms_norm, cube, {shape}, 1e-5)",
        shape="[4], None|[4, 4], fixed_x|[4], vector",
    ),
]
PRODUCTS = [
    *forms("{a} @ {b}", a="x|fixed_x|x[0]|scale", b="y|y.T|fixed_y|vector|scale"),
    *forms("{a} @ {b}", a="cube|fixed_cube", b="cube|cube.mT|fixed_cube"),
    *forms(
        "{added}.clone().{f}({factors})",
        added="y|y.T|fixed_y",
        f="addmm|addmm_",
        factors="x, fixed_x|fixed_x, x|fixed_x, fixed_x",
    ),
    *forms(
        "cube.clone().{f}({factors})",
        f="baddbmm|baddbmm_",
        factors="cube, cube|fixed_cube, fixed_cube|fixed_cube, cube",
    ),
    *forms("torch.mm({factors}, out=torch.empty(4, 4))", factors="x, fixed_x|fixed_x, x"),
    "F.linear(x, fixed_x, vector)",
    "F.linear(cube, fixed_x, scale)",
    *forms(
        "whole('linear', {x}, {weights})",
        x="cube|x|vector|fixed_cube|fixed_x",
        weights="fixed_x|fixed_x, scale|fixed_x, vector|y|y.T|scale|vector",
    ),
]
SAMPLE_WISE = [
    *forms(
        "F.{f}({x}, {weight}, padding=1)",
        f="conv2d|conv_transpose2d",
        x="image|cube",
        weight="fixed_image|fixed_image, vector|image",
    ),
    *forms("F.conv1d({x}, fixed_cube[:, :{c}], groups=4 // {c}, padding=2)", x="cube|x", c="1|4"),
    "F.conv2d(fixed_image, image, padding=1)",
    *forms(
        "F.{f}({x}, 2)",
        f="max_pool2d_with_indices|avg_pool2d|adaptive_avg_pool2d|adaptive_max_pool2d_with_indices",
        x="image|cube",
    ),
    *forms(
        "F.{f}({x}, 2)",
        f="max_pool3d_with_indices|avg_pool3d|adaptive_avg_pool3d|adaptive_max_pool3d_with_indices",
        x="volume|image",
    ),
    *forms("whole('max_pool2d', {x}, [2, 2])", x="image|cube"),
    *forms("F.interpolate({x}, size=3, mode='nearest-exact')", x="cube|image|volume"),
    *forms("F.interpolate(volume, size=3, mode='{mode}')", mode="nearest|trilinear"),
    *forms(
        "F.interpolate(image, size=3, mode={mode})",
        mode="'bicubic'|'bicubic', antialias=True|'bilinear', antialias=True",
    ),
    *forms(
        "F.pad({x}, (1, 0, 2, 0, 0, 1), mode='{mode}')", x="volume|image", mode="reflect|replicate"
    ),
    *forms("F.max_pool1d_with_indices({x}, 3, 1, 1)", x="cube|x"),
    *forms("F.interpolate(cube, size={size}, mode='{mode}')", size="3|7", mode="nearest|linear"),
    *forms("F.interpolate(image, size={size}, mode='{mode}')", size="3|7", mode="nearest|bilinear"),
    *forms("F.pad({x}, (1, -1), mode='{mode}')", x="cube|x", mode="reflect|replicate"),
    *forms("F.pad({x}, (1, -1, 2, 0), mode='{mode}')", x="image|cube", mode="reflect|replicate"),
    *forms("F.group_norm({x}, 2, {weight})", x="image|x", weight="scale|vector"),
    "torch.native_group_norm(cube, None, None, 4, 4, 4, 2, 1e-5)",
    "torch.native_group_norm(x, None, None, 4, 4, 1, 2, 1e-5)",
    "torch.native_group_norm(cube.contiguous(), None, None, 1, 4, 16, 2, 1e-5)",
    *forms(
        "{f}({x}, {weight}, None, scale.clone(), scale.clone(), {training}, 0.1, 1e-5)",
        f="torch.native_batch_norm|aten._native_batch_norm_legit|aten.cudnn_batch_norm|"
        "aten.miopen_batch_norm",
        x="cube|x",
        weight="scale|vector",
        training=BOTH,
    ),
    *forms(
        "aten._native_batch_norm_legit_no_training(cube, None, None, {mean}, scale, 0.1, 1e-5)",
        mean="scale|vector",
    ),
    *forms(
        "aten._batch_norm_{f}({x}, {weight}, None, scale.clone(), scale.clone(), 0.1, 1e-5)[:3]",
        f="with_update|no_update",
        x="cube|x",
        weight="scale|vector",
    ),
    "F.instance_norm(cube)",
]
ATTENTION = [
    *forms(
        "aten._scaled_dot_product_flash_attention_for_cpu({inputs}, {options})",
        inputs="image, image, image|fixed_image, image, fixed_image|fixed_image, fixed_image, image",
        options="is_causal=False|is_causal=True|attn_mask=x|attn_mask=fixed_x|"
        "attn_mask=x[:, None, None]|attn_mask=x[None, None]",
    ),
    *forms("F.scaled_dot_product_attention({x}, {x}, {x})", x="image|cube|x[None, None]"),
    *forms(
        "aten._scaled_dot_product_{kernel}[:2]",
        kernel="flash_attention(image, image, image)|"
        "efficient_attention(fixed_image, image, fixed_image, None, True)|"
        "efficient_attention(fixed_image, fixed_image, fixed_image, image, True)|"
        "cudnn_attention(image, image, image, x[:, None, None], True)|"
        "fused_attention_overrideable(image, image, image, x)|"
        "fused_attention_overrideable(image, image, image)",
    ),
    *forms(
        "aten._scaled_dot_product_attention_math_for_mps({x}, {x}, {x}, {mask})",
        x="x|cube|image|volume",
        mask="None|fixed_x|y",
    ),
    *forms(
        "aten._scaled_dot_product_attention_math_for_mps({x}, {x}, {x}, cube)",
        x="fixed_cube|fixed_image",
    ),
]
RECURRENT = [
    *forms("lstm(cube, batch_first={first}, bidirectional={both})", first=BOTH, both=BOTH),
    *forms(
        "lstm({x}, ({state}))", x="cube|fixed_cube", state="x[None], y[None]|x.T[None], y[None]"
    ),
    "lstm(fixed_cube, (fixed_x[None], y[None]))",
    "lstm(cube, num_layers=2)",
    "lstm(x)",
    "lstm(fixed_cube, weight=cube)",
    *forms(
        "stack('{kernel}', {inputs}, first={first})",
        kernel="cudnn|miopen|mps",
        inputs="cube, fixed_x[None], fixed_y[None]|fixed_cube, x[None], fixed_y[None]|"
        "fixed_cube, fixed_x[None], y[None]|fixed_cube, fixed_x[None], fixed_y[None], weight=cube",
        first=BOTH,
    ),
    *forms("stack('cudnn', cube, x[None], None, first={first})", first=BOTH),
    "stack('cudnn', x, fixed_x[None, :2], None, sizes=[2, 2])",
    *forms(
        "aten._thnn_fused_{cell}_cell({gates}, {state}{biases})",
        cell="lstm",
        gates="x.repeat(1, 4), fixed_x.repeat(1, 4)|fixed_x.repeat(1, 4), y.T.repeat(1, 4)",
        state="fixed_x|y",
        biases="|, vector.repeat(4), scale.repeat(4)",
    ),
    *forms("aten._thnn_fused_gru_cell(x.repeat(1, 3), y.repeat(1, 3), {state})", state="y|y.T"),
]
MOVES = [
    *forms("torch.{f}([x, {other}], {dim})", f="cat|stack", other="y.T|fixed_x", dim="0|1|-1"),
    *forms("cube.flip({dim})", dim="0|-1|(0, 1)"),
    *forms("cube.roll({shifts})", shifts="1|1, 0|-1, -1|(1, 2), (0, 1)"),
    *forms("x.repeat({times})", times="2, 1|1, 2|2, 1, 1"),
    *forms("F.pad(x, {widths}, value=3.0)", widths="(1, -1)|(0, 0, 1, -1)|(1, 2, 3, 4)"),
    *forms("F.{f}({x}, 2)", f="pixel_shuffle|pixel_unshuffle", x="image|cube"),
    "torch.cat([x, torch.empty(0), index])",
    "torch.cat([y, x], out=torch.empty(8, 4))",
]
LOOK_UPS = [
    *forms(
        "{x}.index_select({dim}, {index})",
        x="cube|fixed_cube",
        dim=DIMS,
        index="repeats|labels|index[0]|order[0]",
    ),
    *forms("F.embedding({index}, {table})", index="index|labels|fixed_index", table="x|fixed_x"),
    *forms(
        "F.embedding_bag({bags}, mode='{mode}')",
        bags="index, fixed_x|index, fixed_x, padding_idx=1|index, x|fixed_index, x|"
        "index, fixed_x.clone().requires_grad_()|index.flatten(), fixed_x, order.sort()[0] * 4|"
        "labels, fixed_x, torch.tensor([0, 1, 1, 2, 3, 4]), include_last_offset=True|"
        "labels, fixed_x, torch.tensor([0, 2])|order, fixed_x, F.pad(labels[:1], (1, 0))",
        mode="mean|max",
    ),
    *forms("F.embedding_bag(fixed_index, fixed_x, mode='sum', per_sample_weights={x})", x="x|x.T"),
    *forms(
        "{x}.gather({dim}, {index})",
        x="x|fixed_x",
        dim="0|1|-1",
        index="index|index.T|fixed_index|labels[:, None]|index[:2, :3]",
    ),
    *forms(
        "{x}[{place}]",
        x="image|fixed_image",
        place="order|-1 - order|labels|index|keep|keep.byte()|flags|mask|fixed_mask|:, labels|"
        ":, keep|..., index|torch.arange(4), labels|labels, labels|order[:, None], repeats|"
        ":, labels, labels|:, labels, :, order|:, :, fixed_mask|fixed_mask, labels[:1]|"
        "keep, :, labels[:3]|None, labels",
    ),
    # Example 1 steers both indices towards the one entry that is example 0's.
    *forms(
        "F.pad(x[:1, :1], {widths})[labels[1:2] % 2, labels[1:2] % 2]",
        widths="(0, 1, 0, 1)|(1, 0, 1, 0)",
    ),
    "x[torch.ones(4, dtype=torch.uint8)]",
    "x[0, 0].index_select(0, order[1:2])",
    "F.embedding(index, fixed_x, scale_grad_by_freq=True)",
    "x.flatten().index_select(0, edges.flatten())",
    "x.flatten()[edges]",
    "x[edges % 2 == 0]",
]
WRITES = [
    *forms(
        "{target}.clone().{f}({dim}, {index}, y)",
        target="x|fixed_x",
        f="scatter|scatter_add_",
        dim="0|-1",
        index="index|fixed_index|labels[:, None]|fixed_index[:2, :3]",
    ),
    *forms("fixed_x.clone().scatter_({dim}, {index}, 1.0)", dim="0|1", index="index|index.T"),
    *forms("x.scatter({dim}, index, y, reduce='multiply')", dim="0|1"),
    *forms(
        "x.scatter_reduce({dim}, {index}, y, '{how}', include_self=False)",
        dim="0|1",
        index="index|fixed_index",
        how="mean|amax",
    ),
    *forms(
        "fixed_cube.clone().{f}({dim}, {index}, {source})",
        f="index_add|index_add_",
        dim=DIMS,
        index="order|repeats|labels",
        source="cube|fixed_cube",
    ),
    *forms(
        "assigned({target}, {place}, {values})",
        target="x|fixed_x",
        place="order|labels|flags|keep|(slice(None), order)|"
        "(order, repeats)|(torch.arange(4), labels)",
        values="0.5|y[0, 0]|vector",
    ),
    *forms("assigned({target}, mask, {values})", target="x|fixed_x", values="0.5|y[0, 0]"),
    *forms(
        "{f}(fixed_x.clone(), [{index}], y, {accumulate})",
        f="torch.index_put|aten._index_put_impl_",
        index="order|labels",
        accumulate=BOTH,
    ),
    "assigned(torch.zeros(16), torch.arange(16).view(4, 4), vector)",
    "assigned(torch.zeros(16), torch.arange(16).view(4, 4), vector[:, None])",
    "assigned(fixed_x, torch.ones(4, dtype=torch.uint8), vector)",
    "fixed_x.index_put([repeats], y, accumulate=True)",
    "scale.scatter_add(0, labels, vector)",
    "x[0, 0].scatter_add(0, order[1], y[0, 0])",
    "torch.zeros(16).scatter_add(0, edges.flatten(), x.flatten())",
    "torch.zeros(16).index_add(0, edges.flatten(), x.flatten())",
]
CRITERIA = [
    *forms(
        "F.{f}(x.sigmoid(), {target}.sigmoid(), reduction='{reduction}')",
        f="mse_loss|smooth_l1_loss|huber_loss|soft_margin_loss|binary_cross_entropy|"
        "binary_cross_entropy_with_logits",
        target="y|y.T|fixed_y",
        reduction="none|mean",
    ),
    *forms(
        "F.binary_cross_entropy_with_logits(x, y, {name}={weight}, reduction='none')",
        name="weight|pos_weight",
        weight="scale|vector|vector[:, None]",
    ),
    *forms(
        "F.{f}({scores}, weight={weight}, reduction='{reduction}')",
        f="nll_loss|multi_margin_loss",
        scores="x, labels|x, order|fixed_x, labels|x[0], labels[0]",
        weight="None|scale|vector",
        reduction="none|sum",
    ),
    *forms(
        "F.nll_loss({scores}, ignore_index=1, reduction='none')",
        scores="x, labels|cube, index|image, pixel_labels|image, fixed_pixel_labels",
    ),
    *forms(
        "F.multilabel_margin_loss({scores}, reduction='{reduction}')",
        scores="x, index|fixed_x, index.T|x, fixed_index|x[0], index[0]",
        reduction="none|sum",
    ),
    *forms(
        "F.ctc_loss({scores}, {targets}, {lengths}, reduction='none', zero_infinity=True)",
        scores="cube|cube.transpose(0, 1)|fixed_cube",
        targets="index % 3 + 1|fixed_index % 3 + 1|(fixed_index % 3 + 1).flatten()[:4]",
        lengths="[4] * 4, [1] * 4|labels % 2 + 3, order.clamp(1, 1)",
    ),
    "F.ctc_loss(fixed_cube, fixed_index % 3 + 1, order.clamp(4, 4), labels % 3, reduction='none')",
    *forms(
        "aten.{f}_ctc_loss(cube.transpose(0, 1), {targets} % 3 + 1, [4] * 4, [1] * 4, 0, True, False)[0]",
        f="_cudnn|miopen" if hasattr(torch.ops.aten, "miopen_ctc_loss") else "_cudnn",
        targets="order|labels",
    ),
]
CASES = [
    *ENTRYWISE,
    *ALONG_AXES,
    *LAYER_NORMS,
    *PRODUCTS,
    *SAMPLE_WISE,
    *ATTENTION,
    *RECURRENT,
    *MOVES,
    *LOOK_UPS,
    *WRITES,
    *CRITERIA,
]


def owner(tensor, axis):
    """The example that each entry belongs to. A vector has only one axis to offer."""
    shape = [1] * tensor.ndim
    shape[min(axis, tensor.ndim - 1)] = N
    return np.arange(N).reshape(shape)


@cache
def changed(seed, example, axis):
    """Batch ``seed``, in which ``example`` has been replaced by that of the next batch."""
    return {
        name: torch.where(torch.tensor(owner(old, axis) == example), draw(seed + 1)[name], old)
        for name, old in draw(seed).items()
    }


@cache
def compiled(case):
    return compile(case, "<case>", "eval")


def evaluate(case, batch):
    results = eval(compiled(case), NAMES, batch)
    return [results] if isinstance(results, torch.Tensor) else list(results)


def record(case, axis):
    owners = [(tensor, owner(tensor, axis)) for tensor in draw(0).values()]
    owners.append((EDGES, owner(EDGES, 0)))
    return follow(lambda: evaluate(case, draw(0)), owners, {"edge_index": EDGES})


def moves_unmarked(before, after, marked):
    if not before.shape == after.shape == marked.shape:  # no entry keeps its place
        return not marked.all()
    same = (before == after) | ((before != before) & (after != after))
    return bool((~same.numpy() & ~marked).any())


def violation(case, axes=EXAMPLE_AXES, n_batches=N_BATCHES):
    """Describes an entry that moves with an example whose bit it lacks, if there is one."""
    for axis in axes:
        bits, _ = record(case, axis)
        if bits is None:
            continue
        for seed in range(n_batches):
            before = evaluate(case, draw(seed))
            for example in range(N):
                after = evaluate(case, changed(seed, example, axis))
                for k, result_bits in enumerate(bits):
                    marked = np.asarray(result_bits & bit(np.array(example)) != 0)
                    if moves_unmarked(before[k], after[k], marked):
                        return f"result {k} moves with example {example} along axis {axis}"
    return None


@pytest.mark.parametrize("case", CASES)
def test_no_entry_moves_with_an_example_whose_bit_it_lacks(case):
    assert violation(case) is None


@cache
def cases_by_operator():
    """The cases in which each operator's rule is put to the test: it keeps the examples apart."""
    cases = defaultdict(list)
    for case in CASES:
        bits, operators = record(case, axis=0)
        if bits is not None:
            for name in operators:
                cases[name].append(case)
    return dict(cases)


def test_every_operator_with_a_rule_has_a_case():
    registered = set(dependence.RULES) | dependence.CRITERIA | dependence.ROW_CRITERIA
    assert registered - set(cases_by_operator()) == {"batch_norm_with_update"}  # always couples


def pointwise_operators():
    """Each pointwise operator with a kernel, in the forms that take only tensors and numbers."""
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace != "aten":
            continue
        operator = getattr(getattr(aten, name), overload or "default")
        required = [a for a in operator._schema.arguments if not a.has_default_value()]
        types = [str(argument.type) for argument in required]
        if (
            torch.Tag.pointwise in operator.tags
            and not operator.has_kernel_for_dispatch_key("CompositeImplicitAutograd")
            and not operator._schema.is_mutable
            and not any(argument.kwarg_only for argument in required)
            and set(types) <= {"Tensor", "number", "int", "float"}
            and all(str(result.type) == "Tensor" for result in operator._schema.returns)
        ):
            yield f"aten.{name}.{overload or 'default'}", types


def pointwise_case(operator, types):
    """A call on the first kind of operands that the operator accepts."""
    floats = ["x.sigmoid()", "y.sigmoid()", "vector[:, None].sigmoid()"]
    integers = ["index", "labels[:, None] + 1"]
    for tensors in (floats, integers, ["mask", *floats], ["x", "mask"]):
        operands = iter(tensors)
        arguments = [next(operands, "x") if name == "Tensor" else "1" for name in types]
        if operator.startswith("aten.clamp."):  # both bounds are optional, but one is needed
            arguments.append("y" if operator.endswith("Tensor") else "0.5")
        case = f"{operator}({', '.join(arguments)})"
        with suppress(RuntimeError):
            evaluate(case, draw(0))
            return case
    pytest.fail(f"{operator} accepts none of the operands")


def test_the_pointwise_tag_means_entrywise():
    cases = [pointwise_case(*operator) for operator in pointwise_operators()]
    assert len(cases) > 150
    assert [case for case in cases if violation(case, axes=[0], n_batches=1)] == []


WRONG = {
    "no dependence": np.zeros_like,
    "the next example": lambda bits: np.where(bits == 1 << (N - 1), 1, bits << 1).astype(np.uint8),
}


def spoiled(rule, spoil):
    def wrong_rule(call, bits):
        right = rule(call, bits)
        return list(map(spoil, right)) if isinstance(right, list) else spoil(right)

    return wrong_rule


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize(
    "rule", dict.fromkeys(dependence.RULES.values()), ids=lambda rule: rule.__name__
)
def test_a_rule_made_wrong_is_caught(rule, fault, monkeypatch):
    names = [name for name, registered in dependence.RULES.items() if registered is rule]
    cases = [case for name in names for case in cases_by_operator().get(name, [])]
    for name in names:
        monkeypatch.setitem(dependence.RULES, name, spoiled(rule, WRONG[fault]))
    assert any(map(violation, cases))


@pytest.mark.parametrize("fault", WRONG)
@pytest.mark.parametrize("criterion", ["mse_loss", "nll_loss_forward"])
def test_wrong_terms_of_a_criterion_are_caught(criterion, fault, monkeypatch):
    cases = cases_by_operator()[criterion]
    wrong_terms = spoiled(dependence.criterion_terms, WRONG[fault])
    monkeypatch.setattr(separability, "criterion_terms", wrong_terms)
    assert any(map(violation, cases))


@pytest.mark.parametrize(
    ("operator", "case"),
    [
        ("cumsum", "cube.clone().cumsum(0)"),
        ("sort", "cube.clone().sort(0)"),
        ("mm", "fixed_x @ y"),
        ("roll", "cube.roll(1, 0)"),
        ("gather", "x.gather(0, index)"),
    ],
)
def test_an_operator_mistaken_for_entrywise_is_caught(operator, case, monkeypatch):
    assert case in CASES
    monkeypatch.setitem(dependence.RULES, operator, dependence.entrywise)
    assert violation(case) is not None


def test_a_look_up_trusted_to_stay_where_it_was_recorded_is_caught(monkeypatch):
    monkeypatch.setattr(Separability, "chosen_by_data", lambda self, index: False)
    assert any(map(violation, LOOK_UPS))
