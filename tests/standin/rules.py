"""What the stand-in refuses, and what makes the host wait for it."""

import traceback
from contextlib import contextmanager
from functools import cache
from importlib.resources import files

import torch
import yaml

from tests.standin import twins
from tests.standin.memory import aten, is_on_device

_INDEXING = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
# From the documentation of torch.use_deterministic_algorithms, without the backward passes of
# layers, which training could not run either.
_NOT_DETERMINISTIC = {
    aten.median.dim,
    aten.median.dim_values,
    aten.nanmedian.dim,
    aten.nanmedian.dim_values,
    aten.histc.default,
    aten.put_.default,
}
_logs = []
_mps_contexts = []


@contextmanager
def as_mps():
    """No float64, and the operators that this release of torch has on Apple's GPUs."""
    whole = {} if _mps_contexts else twins.WHOLE
    _mps_contexts.append(None)
    try:
        with twins.registered(whole, "PrivateUse1"):
            yield
    finally:
        _mps_contexts.pop()


@contextmanager
def synchronisations():
    """A list that receives the package's innermost line each time that the host waits."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


def note_synchronisation():
    if not _logs:
        return
    places = (f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_stack(None))
    place = next((place for place in places if "/sgnstats/" in place), "outside the package")
    for log in _logs:
        log.append(place.rpartition("/sgnstats/")[2])


def check_call(operator, args, kwargs):
    is_indexing = operator.overloadpacket in _INDEXING
    operands = tensors_in([args[0], *args[2:]] if is_indexing else [*args, *kwargs.values()])
    if any(tensor.ndim and not is_on_device(tensor) for tensor in operands):
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found standin:0 and cpu ({operator})"
        )
    is_weighted_count = operator is aten.bincount.default and len(operands) > 1
    is_unordered = operator in _NOT_DETERMINISTIC or is_weighted_count
    if is_unordered and torch.are_deterministic_algorithms_enabled():
        raise RuntimeError(f"{operator} does not have a deterministic implementation")
    if _mps_contexts and operator.name().removeprefix("aten::") in _missing_on_mps():
        raise NotImplementedError(f"{operator} is not implemented for the MPS device")
    if _waits(operator, args, kwargs):
        note_synchronisation()


def check_result(tensor):
    if _mps_contexts and tensor.dtype in (torch.float64, torch.complex128):
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")


def tensors_in(values):
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [leaf for leaves in nested for leaf in leaves if isinstance(leaf, torch.Tensor)]


def _waits(operator, args, kwargs):
    """Whether the host must know a value, or the size of a result that depends on values."""
    if operator.overloadpacket in _INDEXING:
        return any(index.dtype == torch.bool or index.is_cpu for index in tensors_in(args[1]))
    if kwargs.get("output_size") is not None:
        return False
    return bool(
        {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
    )


@cache
def _missing_on_mps():
    """Read from torch's own table of kernels."""
    table = files("torchgen") / "packaged/ATen/native/native_functions.yaml"
    entries = yaml.load(table.read_bytes(), yaml.CSafeLoader)
    by_name = {entry["func"].partition("(")[0]: entry for entry in entries}

    def is_missing(entry):
        delegate = by_name.get(entry.get("structured_delegate"), {})
        backends = " ".join([*entry.get("dispatch", ()), *delegate.get("dispatch", ())])
        keys = set(backends.replace(",", " ").split())
        return "CPU" in keys and not ("MPS" in keys or "Composite" in backends)

    return {name for name, entry in by_name.items() if is_missing(entry)}
