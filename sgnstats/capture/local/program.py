"""Record a forward pass over a whole graph, keeping what does not depend on the dropout masks.

A tensor is *fixed* if no mask has entered it. It is computed here, once, with its autograd graph.
Any other is a :class:`Step`, which only says how it is made, so that it can be computed later on
a few of its rows.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.tape import describe
from sgnstats.capture.trees import map_leaves, tensors_in

_SHAPE_ONLY = frozenset(
    "empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full".split()
)


@dataclass(eq=False, kw_only=True)
class Step:
    """One operator call whose result depends on a mask."""

    op: Any
    arguments: dict[str, Any]  # by name, with steps in place of the tensors that are not fixed
    shape: tuple[int, ...]
    dtype: torch.dtype
    number: int  # steps come after their operands

    @property
    def name(self) -> str:
        return describe(self.op).name


def is_mask(op: Any, args: Any) -> bool:
    """Whether this call draws a dropout mask, as ``noise.bernoulli_(p)`` does."""
    is_bernoulli = describe(op).name == "bernoulli" and internals.schema(op).is_mutable
    return is_bernoulli and args[0].ndim > 0 and not tensors_in(args[1:])


class _DropoutOutOfPlace(TorchFunctionMode):
    """In place, dropout would overwrite the fixed tensor that every draw starts from."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.dropout:
            kwargs["inplace"] = False
        return func(*args, **kwargs)


@dataclass
class Program:
    masks: list[Step] = field(default_factory=list)  # in the order in which they are drawn
    entries: int = 0  # that the whole pass wrote
    _steps: dict[int, tuple[Tensor, Step]] = field(default_factory=dict)  # by the tensor's id
    _n_steps: int = 0

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _DropoutOutOfPlace(), internals.dispatch_mode(self._run):
            yield

    def value_of(self, tensor: Any) -> Any:
        """The step that made ``tensor``, or the tensor itself if it is fixed."""
        return self._steps[id(tensor)][1] if id(tensor) in self._steps else tensor

    def forget_tensors(self) -> None:
        self._steps.clear()

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        operator = describe(op)
        draws_mask = is_mask(op, args)
        if torch.Tag.nondeterministic_seeded in op.tags and not draws_mask:
            raise NotApplicable(f"the model draws from {operator.name}, which is not dropout")
        inputs = tensors_in([args, kwargs])
        varies = any(id(tensor) in self._steps for tensor in inputs)
        if operator.name in _SHAPE_ONLY or not (varies or draws_mask):
            result = op(*args, **kwargs)
            if isinstance(result, Tensor) and not operator.is_view:
                self.entries += result.numel()
            return result
        arguments = dict(operator.arguments)
        arguments.update(zip(arguments, args, strict=False), **kwargs)
        arguments = map_leaves(self.value_of, arguments)
        first = next(iter(arguments))
        if internals.schema(op).is_mutable and not draws_mask and id(args[0]) not in self._steps:
            if args[0].requires_grad:
                raise NotApplicable("dropout enters a tensor that is changed in place")
            arguments[first] = args[0].clone()
        result = args[0].fill_(1) if draws_mask else op(*args, **kwargs)
        outputs = tensors_in(result)
        if not outputs:
            raise NotApplicable("the model reads values into Python that depend on dropout")
        for place, output in enumerate(outputs):
            step = Step(
                op=op,
                arguments={**arguments, first: None} if draws_mask else arguments,
                shape=tuple(output.shape),
                dtype=output.dtype,
                number=self._n_steps if place == 0 else -1,  # only first results have rules
            )
            self._steps[id(output)] = output, step
        self._n_steps += 1
        self.entries += 0 if operator.is_view else outputs[0].numel()
        if draws_mask:
            self.masks.append(self.value_of(result))
        return result
