"""Note each call of the model in the autograd graph, so that a backward pass knows its batch."""

import copy
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle

from sgnstats.capture import tokens
from sgnstats.capture.per_example.nodes import Node
from sgnstats.capture.trace import internals
from sgnstats.capture.trees import leaves, tensors_in


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """A call of the model, or of a part of it, from outside the model."""

    module: nn.Module
    inputs: Any  # as plain lists and dicts
    is_first: bool  # whether no input comes from an earlier part of the graph
    is_packed: bool
    autocast: torch.dtype | None
    # Where the batch may be run again: the arguments themselves, and by id their tensors' values.
    arguments: tuple[Any, Any] | None
    values: dict[int, tuple[Tensor, Tensor]]


class Output(NamedTuple):
    call: Call
    position: int  # among the tensors that the call returned
    number: int  # among the results of its node
    value: Tensor | None  # kept only where the batch may be run again


class Calls:
    """The hooks on a model's modules. They change no argument and no result.

    ``on_evaluation`` is called when the model runs in eval mode without gradients.
    """

    def __init__(
        self, model: nn.Module, *, keeps_batch: bool, on_evaluation: "WeakMethod[Any]"
    ) -> None:
        self._modules = [module for module in model.modules() if _has_parameters(module)]
        self._on_evaluation = on_evaluation
        self._call: Call | None = None
        is_sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
        self._shards = {m: list(m.parameters()) for m in self._modules} if is_sharded else {}
        self.keeps_batch = keeps_batch
        self.depth = 0
        self.has_been_called = False
        self.gathered: dict[int, Tensor] = {}  # the parameter that FSDP puts for a shard, by its id
        self.process_group: Any = None  # of a DistributedDataParallel that the model has run in
        self.is_in_backward = False  # checkpointing calls modules there

    def hook(self, undo: ExitStack) -> None:
        for module in self._modules:
            _Hook(self._before, partial(module.register_forward_pre_hook, with_kwargs=True), undo)
            _Hook(self._after, partial(module.register_forward_hook, always_call=True), undo)

    def outputs_at(self, node: Node) -> list[Output]:
        return node.metadata.get(id(self), [])

    def _before(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.depth += 1
        self.has_been_called = True
        if self._shards:
            for shard, parameter in zip(self._shards[module], module.parameters(), strict=False):
                if parameter is not shard:
                    self.gathered[id(shard)] = parameter
        if self.depth == 1 and torch.is_grad_enabled() and not self.is_in_backward:
            self._call = self._new_call(module, args, kwargs)
            self.process_group = internals.running_ddp_group() or self.process_group

    def _new_call(self, module: nn.Module, args: Any, kwargs: Any) -> Call:
        tensors = tensors_in(as_plain((args, kwargs), lambda tensor: tensor))
        device_type = next(module.parameters()).device.type
        is_mixed = torch.is_autocast_enabled(device_type)
        # The model may change its input in place.
        values = {id(t): (t, t.detach().clone()) for t in tensors} if self.keeps_batch else {}
        return Call(
            module=module,
            inputs=as_plain((args, kwargs), Tensor.detach),
            is_first=all(tensor.grad_fn is None for tensor in tensors),
            is_packed=any(isinstance(arg, nn.utils.rnn.PackedSequence) for arg in args),
            autocast=torch.get_autocast_dtype(device_type) if is_mixed else None,
            arguments=(args, kwargs) if self.keeps_batch else None,
            values=values,
        )

    def _after(self, module: nn.Module, args: Any, result: Any) -> None:
        """In the nodes' own metadata, so that a call is forgotten with its graph."""
        self.depth = max(self.depth - 1, 0)
        if self.depth:
            return
        call = self._call
        self._call = None
        if call is None:
            is_evaluation = not (torch.is_grad_enabled() or module.training)
            if is_evaluation and (tell := self._on_evaluation()) is not None:
                tell()
            return
        for position, tensor in enumerate(returned_tensors(result)):
            node: Node = tensor.grad_fn
            # An input that was changed in place would keep its own graph alive.
            if node is not None and id(tensor) not in call.values:
                value = tensor.detach().clone() if self.keeps_batch else None
                output = Output(call, position, tensor.output_nr, value)
                node.metadata.setdefault(id(self), []).append(output)


class _Hook:
    """It never raises. A copy of the model, or a pickle of it, gets a hook that does nothing."""

    def __init__(
        self, function: Any, register: Callable[[Any], RemovableHandle], undo: ExitStack
    ) -> None:
        self._function = function
        self._undo = undo
        self._handle = register(self)
        undo.callback(self._handle.remove)

    def __call__(self, *arguments: Any) -> None:
        if not torch.compiler.is_compiling():
            with suppress(Exception):  # the call then goes unseen, which is reported
                self._function(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        # From the standard library, so that the pickle opens without sgnstats.
        return partial, (logging.getLogger("sgnstats").log, logging.NOTSET)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        self._undo.callback(copy.deepcopy(self._handle, memo).remove)
        maker, arguments = self.__reduce__()
        return maker(*arguments)


def _has_parameters(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)  # it takes no hooks
    return not is_scripted and next(module.parameters(), None) is not None


def as_plain(tree: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """The tensors in new lists and dicts. The user's own containers are only read."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, list | tuple):
        return [as_plain(branch, function) for branch in tree]
    if hasattr(type(tree), "edge_index"):  # PyG's Data
        tree = {name: getattr(tree, name, None) for name in ("x", "edge_index", "batch")}
    elif not isinstance(tree, Mapping):
        is_record = is_dataclass(tree) or isinstance(tree, torch.distributions.Distribution)
        tree = getattr(tree, "__dict__", {}) if is_record else {}
    return {name: as_plain(branch, function) for name, branch in tree.items()}


def returned_tensors(result: Any) -> list[Tensor]:
    return leaves(as_plain(result, lambda tensor: tensor))


def data_calls(outputs: Iterable[Output]) -> list[Call]:
    """The calls of the module that is given the batch, and not of one that is given positions."""
    calls = [call for call in dict.fromkeys(output.call for output in outputs) if _size(call)]
    first = [call for call in calls if call.is_first] or calls[:1]
    largest = max(first, key=_size, default=None)
    return [call for call in first if largest and call.module is largest.module]


def _size(call: Call) -> int:
    main = tokens.main_input(call.inputs)
    return 0 if main is None else main.numel()
