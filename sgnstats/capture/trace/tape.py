"""Record the operators of a forward pass, and which of them depend on the batch.

The tape only observes: every operator runs with the arguments that it was called with.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sgnstats.capture.trace import internals
from sgnstats.capture.trace.internals import storage_key as storage
from sgnstats.capture.trees import tensors_in

# Their results take only a shape from their argument.
_FACTORIES = frozenset(
    (
        "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full "
        "new_empty_strided is_same_size"
    ).split()
)
# These only choose a kernel, on a GPU.
_KERNEL_CHOICES = frozenset({"use_cudnn_ctc_loss", "use_miopen_ctc_loss"})
_HALF = (torch.float16, torch.bfloat16)
# Methods by which a tensor's values leave torch without passing through an operator.
_EXPORTS = frozenset(
    (
        "numpy tolist data_ptr __array__ __dlpack__ __repr__ __format__ __deepcopy__ __reduce_ex__"
    ).split()
)
_CONSTRUCTORS = frozenset({"tensor", "as_tensor", "new_tensor"})  # they read tensors in a list
NONE, MEAN, SUM = range(3)  # how an ATen criterion numbers its reductions
# These look whether a batch has any padding, to leave out a mask that would do nothing.
_SHORTCUTS = ("transformers.masking_utils", "transformers.modeling_attn_mask_utils")
_MASKS = (torch.bool, torch.uint8)


@dataclass(frozen=True, kw_only=True)
class Operator:
    """What the analysis needs of an ATen operator's schema."""

    name: str  # an in-place operator goes by the name of its plain form
    arguments: list[tuple[str, Any]]  # names and defaults
    is_view: bool
    has_dynamic_shape: bool  # whether the values of an argument decide the shape of the result
    pointwise: bool
    is_random: bool


@cache
def describe(op: Any) -> Operator:
    schema = internals.schema(op)
    name = schema.name.split("::")[1]
    aliases = any(r.alias_info is not None for r in schema.returns)
    return Operator(
        name=name.strip("_"),
        arguments=[(a.name, a.default_value) for a in schema.arguments],
        is_view=(aliases and not schema.is_mutable)
        or torch.Tag.inplace_view in op.tags
        or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        # That of ctc_loss is its workspace's, which is not handed out.
        has_dynamic_shape=torch.Tag.dynamic_output_shape in op.tags and name != "_ctc_loss",
        pointwise=torch.Tag.pointwise in op.tags,
        is_random=torch.Tag.nondeterministic_seeded in op.tags,
    )


@dataclass(frozen=True, kw_only=True)
class Call:
    """One operator call that read the batch."""

    op: Any
    arguments: dict[str, Any]
    inputs: list[Tensor]
    outputs: list[Tensor]
    within: str  # the torch function that made the call


@dataclass
class Work:
    """The size of a forward pass."""

    operators: float = 0
    products: float = 0  # multiply-adds
    elements: float = 0  # written


@dataclass(frozen=True, kw_only=True)
class Escape:
    """Values of the batch that Python got to see, and so could branch on or compute with."""

    tensor: Tensor
    as_shape: bool  # as in ``len(x[mask])``, and not as in ``x.item()``
    by_pyg: bool  # read by PyG's own code, which sizes its tensors so
    is_shortcut: bool  # read only to choose between two ways of computing the same


def _calling_module() -> str:
    frame = inspect.currentframe()
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if not module.startswith(("torch.", "sgnstats.capture.")):  # which only pass the call on
            return module
        frame = frame.f_back
    return ""


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def _copies(args: Any, outputs: list[Tensor]) -> bool:
    return any(storage(output) != storage(args[0]) for output in outputs)


class Tape:
    """While recording, follows the tensors of a batch through every operator."""

    def __init__(
        self, batch: Iterable[Tensor], observer: Callable[[Call], Any] | None = None
    ) -> None:
        self.observer = observer
        self.dependent = {storage(tensor): tensor for tensor in batch}
        self.nodes: dict[Any, Any] = {}  # autograd nodes that read the batch: the observer's notes
        self.escapes: list[Escape] = []
        self.reductions: list[Call] = []  # those that made one number of the batch
        self.work = Work()  # all of it
        self.differentiable = Work()  # the part that a backward pass revisits
        self.random_elements = 0  # written by the operators that random numbers have entered
        self._random: set[Any] = set()  # the storages of their results
        self.half_precision: torch.dtype | None = None  # the coarsest type, if below float32
        self.has_own_generator = False
        self.ignores_targets = False
        self.adds_hooks = False
        self.dependent_elements = 0  # written by the operators that read the batch
        self.picks_shared_rows = (
            False  # whether the batch indexes activations that it did not enter
        )
        self.rebinds_data = False  # as in ``x.data = ...``
        self.within = ""  # the torch function that is running
        self.is_checking_range = False
        self._unlinked: tuple[Tensor, Any] | None = None

    @contextmanager
    def recording(self) -> Iterator["Tape"]:
        with _FunctionObserver(self), internals.dispatch_mode(self._run):
            yield self
        self._link()

    def note_escapes(self, tensors: Iterable[Tensor], *, as_shape: bool = False) -> None:
        for tensor in tensors:
            if storage(tensor) in self.dependent and not self.is_checking_range:
                caller = _calling_module()
                escape = Escape(
                    tensor=tensor,
                    as_shape=as_shape,
                    by_pyg=caller.startswith("torch_geometric."),
                    is_shortcut=caller in _SHORTCUTS,
                )
                self.escapes.append(escape)

    def _link(self) -> None:
        """Autograd attaches its node after an operator returns, so it is read one call later."""
        if self._unlinked is not None:
            result, note = self._unlinked
            self._unlinked = None
            if result.grad_fn is not None:
                self.nodes[result.grad_fn] = note

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operator = describe(op)
        self.work.operators += 1
        self._link()
        result = op(*args, **kwargs)
        outputs = _tensors([result])
        # In inference mode, reshape and the like arrive whole, and may copy after all.
        if operator.is_view and not (torch.is_inference_mode_enabled() and _copies(args, outputs)):
            return result
        inputs = _tensors((*args, *kwargs.values()))
        if operator.is_random or (self._random and any(storage(t) in self._random for t in inputs)):
            self._random.update(map(storage, outputs))
            self.random_elements += sum(output.numel() for output in outputs)
        self.has_own_generator |= kwargs.get("generator") is not None
        self._count(operator.name, args, inputs, outputs)
        if operator.name in _FACTORIES or not any(storage(t) in self.dependent for t in inputs):
            return result
        if not outputs:
            self.note_escapes([] if operator.name in _KERNEL_CHOICES else inputs)
            return result
        if operator.name == "index":  # only a mask decides the shape
            self.note_escapes([t for t in inputs[1:] if t.dtype in _MASKS], as_shape=True)
        elif operator.has_dynamic_shape:
            self.note_escapes(inputs, as_shape=True)
        self.dependent_elements += outputs[0].numel()
        if operator.name in ("index", "index_select") and storage(inputs[0]) not in self.dependent:
            self.picks_shared_rows |= inputs[0].grad_fn is not None
        arguments = dict(operator.arguments)
        arguments.update(zip(arguments, args, strict=False), **kwargs)
        if operator.name.startswith("nll_loss") and arguments["reduction"] == MEAN:
            self.ignores_targets |= bool((arguments["target"] == arguments["ignore_index"]).any())
        self.dependent.update((storage(tensor), tensor) for tensor in outputs)
        call = Call(op=op, arguments=arguments, inputs=inputs, outputs=outputs, within=self.within)
        if not outputs[0].ndim and inputs[0].ndim:
            self.reductions.append(call)
        self._unlinked = outputs[0], self.observer and self.observer(call)
        return result

    def _count(self, name: str, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if not outputs:
            return
        if outputs[0].dtype in _HALF and self.half_precision != torch.bfloat16:
            self.half_precision = outputs[0].dtype
        size = outputs[0].numel()
        if name in ("mm", "addmm", "bmm", "baddbmm") and args[-2].layout == torch.strided:
            products = size * args[-2].shape[-1]
        elif name == "linear":
            products = size * args[1].shape[-1]
        elif name == "convolution":
            products = size * args[1].shape[1:].numel()
        elif "attention" in name:
            products = 2 * size * args[1].shape[-2]
        else:
            products = 0
        self.work.products += products
        self.work.elements += size
        if any(tensor.requires_grad for tensor in inputs):
            self.differentiable.operators += 1
            self.differentiable.products += products
            self.differentiable.elements += size


class _FunctionObserver(TorchFunctionMode):
    """Notices what happens to tensors without passing through an operator."""

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        tape = self.tape
        if name in _EXPORTS:
            tape.note_escapes(args[:1])
        elif name in _CONSTRUCTORS:
            tape.note_escapes(
                tensors_in([value for value in args if isinstance(value, list | tuple)])
            )
        tape.adds_hooks |= name in ("register_hook", "register_post_accumulate_grad_hook")
        tape.rebinds_data |= name == "__set__" and func.__self__.__name__ == "data"
        tape.within = name
        if name == "one_hot":  # given the number of classes, it reads labels only to check them
            n_classes = kwargs.get("num_classes", args[1] if len(args) > 1 else -1)
            tape.is_checking_range = n_classes != -1
        try:
            return func(*args, **kwargs)
        finally:
            tape.is_checking_range = False
