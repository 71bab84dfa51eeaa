"""Every private name of torch that a capture uses.

Torch may rename any of these in any release. Each is looked up when it is needed, never on import,
and one that is gone raises :class:`MissingInternal`. The capture then takes the plain loop, which
needs none of them, and gives the name as its reason.
"""

import gc
import importlib
import sys
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from sgnstats.capture.errors import MissingInternal

Node = Any  # torch.autograd.graph.Node, whose saved values are attributes


def _attribute(owner: Any, name: str) -> Any:
    """``owner.name``, where ``name`` may hold dots."""
    try:
        return attrgetter(name)(owner)
    except AttributeError:
        raise MissingInternal(f"torch {torch.__version__} has no private name {name}") from None


def _imported(module: str, name: str) -> Any:
    try:
        return _attribute(importlib.import_module(module), name)
    except ImportError:
        raise MissingInternal(f"torch {torch.__version__} has no private name {module}") from None


# The dispatcher


def dispatch_mode(run: Callable[[Any, Any, dict[str, Any]], Any]) -> Any:
    """A context in which ``run(operator, args, kwargs)`` is called in place of each operator."""
    return _forwarding(_imported("torch.utils._python_dispatch", "TorchDispatchMode"))(run)


@cache
def _forwarding(base: Any) -> Any:
    class Mode(base):
        def __init__(self, run: Callable[..., Any]) -> None:
            super().__init__()
            self.run = run

        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # nothing is compiled during a capture, and importing dynamo takes seconds

        def __torch_dispatch__(
            self, op: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self.run(op, args, kwargs or {})

    return Mode


def schema(operator: Any) -> Any:
    """The name, arguments and aliasing of an ATen operator."""
    return _attribute(operator, "_schema")


def may_write(operator: Any) -> bool:
    """Whether an operator of ``torch.ops``, or any of its overloads, declares that it writes."""
    if hasattr(operator, "overloads"):
        return any(may_write(getattr(operator, name)) for name in operator.overloads())
    return schema(operator).is_mutable


def storage_key(tensor: Tensor) -> int:
    """A number that all views of the same memory share, for as long as one of them lives."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return id(tensor)
    return _attribute(tensor.untyped_storage(), "_cdata")


def softmax_backward(*, log: bool) -> Any:
    """The kernel ``(gradient, result, axis, dtype)`` behind softmax or log-softmax."""
    name = "_log_softmax_backward_data" if log else "_softmax_backward_data"
    return _attribute(torch.ops.aten, name)


def layer_norm_backward() -> Any:
    """The kernel ``(gradient, input, shape, mean, 1 / std, weight, bias, wanted)`` of layer norm."""
    return _attribute(torch.ops.aten, "native_layer_norm_backward")


# Autograd nodes


def saved(node: Node, name: str) -> Any:
    """An argument or result that ``node`` kept for the backward pass."""
    return _attribute(node, f"_saved_{name}")


def has_saved(node: Node, name: str) -> bool:
    """Whether ``node`` is of a kind that keeps this. Nothing is unpacked to find out."""
    return hasattr(type(node), f"_saved_{name}")


def _checkpointed(node: Node) -> list[Any]:
    """What stands for the tensors of ``node`` that non-reentrant checkpointing will recompute."""
    holders = []
    for name in _raw_saved_names(node.__class__):
        kept = getattr(node, name)
        for tensor in kept if isinstance(kept, tuple) else [kept]:
            hook = None if tensor is None else _attribute(tensor, "unpack_hook")
            if getattr(hook, "__module__", "") == "torch.utils.checkpoint":
                holders.append(_attribute(tensor, "data"))
    return holders


@cache
def _raw_saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def is_recomputed(node: Node) -> bool:
    return bool(_checkpointed(node))


class _Unspent(dict[Any, Any]):
    def __setitem__(self, task: Any, handle: Any) -> None:
        if handle is not None:
            super().__setitem__(task, handle)


def keep_recomputed(node: Node) -> None:
    """Let a checkpoint's tensors be read more than once. They are freed when ``node`` has run."""
    for holder in _checkpointed(node):
        holder.handles = _Unspent(_attribute(holder, "handles"))


def signed(saved_integer: int) -> int:
    """A negative integer that a node saved reads as an unsigned one of 64 bits."""
    return saved_integer - 2**64 if saved_integer >= 2**63 else saved_integer


def leaf_tensor(node: Node) -> Tensor:
    """The tensor whose gradient ``node`` accumulates. It is a node without operands."""
    return _attribute(node, "variable")


def result_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    """The shape of the tensor that ``node`` made in the forward pass."""
    return tuple(_attribute(node, "_input_metadata")[output].shape)


def result_shapes(node: Node) -> list[tuple[int, ...]]:
    return [tuple(result.shape) for result in _attribute(node, "_input_metadata")]


def n_results(node: Node) -> int:
    """How many of the tensors that ``node`` made can have a gradient."""
    return len(_attribute(node, "_input_metadata"))


def result_dtype(node: Node) -> torch.dtype:
    return _attribute(node, "_input_metadata")[0].dtype


def custom_function(node: Node) -> type:
    """The subclass of ``torch.autograd.Function`` whose backward pass ``node`` runs."""
    return _attribute(node, "_forward_cls")


# Hooks and version counters


def global_module_hooks() -> list[Any]:
    """What ``register_module_forward_hook`` and its kin were given."""
    kinds = ("forward_pre", "forward", "backward_pre", "backward")
    return [_attribute(torch.nn.modules.module, f"_global_{kind}_hooks") for kind in kinds]


def gradient_hooks(tensor: Tensor) -> dict[int, Any]:
    """What ``tensor.register_hook`` was given. Changing the dictionary changes the hooks."""
    return _attribute(tensor, "_backward_hooks") or {}


def accumulation_hooks(tensor: Tensor) -> dict[int, Any]:
    """What ``tensor.register_post_accumulate_grad_hook`` was given."""
    return _attribute(tensor, "_post_accumulate_grad_hooks") or {}


def version(tensor: Tensor) -> int:
    """How often ``tensor`` was written in place."""
    return _attribute(tensor, "_version")


def set_version(tensor: Tensor, number: int) -> None:
    _attribute(torch, "_C._autograd._unsafe_set_version_counter")([tensor], [number])


# Wrappers and processes

COMPILER_MODULE = "torch._dynamo"  # torch.compile imports it


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """The module that ``torch.compile`` wrapped, if ``module`` is its wrapper."""
    return dict(module.named_children()).get("_orig_mod")


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether ``module`` is a wrapper of ``torch.compile``, or has had its ``compile()`` called."""
    in_place = getattr(module, "_compiled_call_impl", None) is not None
    return in_place or compiled_original(module) is not None


def running_ddp_group() -> Any:
    """The process group of the DistributedDataParallel whose forward pass is running, if any."""
    wrapper = _attribute(torch.nn.parallel.DistributedDataParallel, "_active_ddp_module")
    return None if wrapper is None else wrapper.process_group


def without_compile_wrappers(name: str) -> str:
    """A parameter's name as it was before any module was compiled."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def stop_workers(batches: Any) -> None:
    """End the processes behind the iterator of a DataLoader, as its deletion would."""
    _attribute(batches, "_shutdown_workers")()


def thread_frames() -> dict[int, Any]:
    """The frame that each thread is running. Python documents this name, despite its underscore."""
    # Python 3.11 holds a lock meanwhile, on which a collection of thread-local data would wait.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_enabled:
            gc.enable()


def default_store() -> Any:
    """The key-value store through which the ranks of torch.distributed found each other."""
    return _attribute(torch, "distributed.distributed_c10d._get_default_store")()
