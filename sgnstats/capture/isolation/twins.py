"""Let other tensors stand in for a model's parameters, wherever the user's code names them.

A copy of the model would not do: a loss that names the model, or holds a list of its parameters,
would still see the original.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sgnstats.capture.isolation.barrier import written_by
from sgnstats.capture.trace import internals
from sgnstats.capture.trees import map_leaves, tensors_in
from sgnstats.tensors.devices import float64_device, has_float64


class Substitution(TorchFunctionMode):
    """Hands torch the twin of each tensor that has one."""

    def __init__(self, twins: dict[int, Tensor]) -> None:
        super().__init__()
        self.twins = twins  # by the id of the original

    def _swap(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._swap, value))
        return self.twins.get(id(value), value)

    def _swapped(self, args: Any, kwargs: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        return self._swap(args), {name: self._swap(value) for name, value in (kwargs or {}).items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._swapped(args, kwargs)
        return func(*args, **kwargs)


class Widening(Substitution):
    """Also widens a float32 tensor that meets a float64 one, such as class weights in a closure."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._swapped(args, kwargs)
        dtypes = {tensor.dtype for tensor in tensors_in((args, kwargs))}
        sets_attribute = getattr(func, "__name__", "") == "__set__"  # as in x.data = y
        is_mixed = {torch.float32, torch.float64} <= dtypes
        if is_mixed and not (sets_attribute or written_by(func, args, kwargs)):
            args, kwargs = map_leaves(_widened, (args, kwargs))
        return func(*args, **kwargs)


class WideningOnHost(Widening):
    """For a device without float64: what the user's code has or makes there goes to the host."""

    def __init__(self, twins: dict[int, Tensor], device: torch.device) -> None:
        super().__init__(twins)
        self._kind = device.type

    def _on_host(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.cpu()
        is_device = isinstance(value, str | torch.device)
        return "cpu" if is_device and str(value).partition(":")[0] == self._kind else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = self._swapped(args, kwargs)
        is_attribute = getattr(func, "__name__", "") in ("__get__", "__set__")
        writes_there = any(not tensor.is_cpu for tensor in written_by(func, args, kwargs))
        if not (is_attribute or writes_there):
            args, kwargs = map_leaves(self._on_host, (args, kwargs))
        return super().__torch_function__(func, types, args, kwargs)


def _widened(value: Any) -> Any:
    return value.double() if isinstance(value, Tensor) and value.dtype == torch.float32 else value


def _twin(tensor: Tensor, widen: bool) -> Tensor:
    values = tensor.detach()
    if widen:
        values = values.to(float64_device(values.device))
        values = values.to(torch.promote_types(values.dtype, torch.float64))
    if not isinstance(tensor, nn.Parameter):
        return values
    twin = nn.Parameter(values, tensor.requires_grad)
    vars(twin).update(vars(tensor))
    if tensor.requires_grad:
        for hook in internals.gradient_hooks(tensor).values():
            twin.register_hook(hook)
        for hook in internals.accumulation_hooks(tensor).values():
            twin.register_post_accumulate_grad_hook(hook)
    return twin


@contextmanager
def twinned(
    modules: Sequence[nn.Module], device: torch.device, *, widen: bool
) -> Iterator[Substitution]:
    """Put twins into the modules. The substitution covers references from outside them.

    With ``widen``, parameters and buffers get float64 copies, on the host if ``device`` has no
    float64. Without it, trainable parameters get aliases, whose gradients DistributedDataParallel
    does not hear of.
    """
    twins: dict[int, Tensor] = {}
    with ExitStack() as undo:
        for module in nn.ModuleList(modules).modules():
            parameters = module.named_parameters(recurse=False, remove_duplicate=False)
            buffers = module.named_buffers(recurse=False, remove_duplicate=False)
            for name, tensor in [*parameters, *buffers]:
                is_inexact = tensor.is_floating_point() or tensor.is_complex()
                if not (is_inexact if widen else tensor.requires_grad):
                    continue
                if id(tensor) not in twins:
                    twins[id(tensor)] = _twin(tensor, widen)
                undo.callback(setattr, module, name, tensor)
                setattr(module, name, twins[id(tensor)])
        if not widen:
            yield Substitution(twins)
        else:
            yield Widening(twins) if has_float64(device) else WideningOnHost(twins, device)
