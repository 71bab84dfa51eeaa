"""What one object holds at one moment, and how to write that back into the same object.

A snapshot is shallow. What the object refers to has snapshots of its own, so identities and
aliases survive a restoration.
"""

import copy
import io
from abc import ABC, abstractmethod
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from operator import is_
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import MissingInternal
from sgnstats.capture.trace import internals

T = TypeVar("T")
ABSENT = object()  # the value of a variable that is not set
ATOMS = frozenset(
    {
        type(None),
        bool,
        int,
        float,
        complex,
        str,
        bytes,
        range,
        torch.Size,
        torch.dtype,
        torch.device,
    }
)
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(value: Any) -> bool:
    """Whether ``value`` is a number, a text or a tuple of those."""
    if isinstance(value, tuple):
        return all(map(is_plain, value))
    return type(value) in ATOMS or isinstance(value, np.generic) or value is ABSENT


def _holds_floats(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_floats, value))
    return isinstance(value, float | np.floating)


def _identical(now: Iterable[Any], before: Iterable[Any]) -> bool:
    return all(map(is_, now, before))


def _additions_are_plain(now: Iterable[Any], before: Iterable[Any]) -> bool:
    known = set(map(id, before))
    return all(id(value) in known or is_plain(value) for value in now)


class Snapshot(ABC):
    __slots__ = ()

    @abstractmethod
    def has_changed(self) -> bool: ...

    @abstractmethod
    def restore(self) -> None: ...

    def change_is_plain(self) -> bool:
        """Whether nothing but numbers and text was stored."""
        return False

    def is_longer_log(self) -> bool:
        """Whether this is a list to which only whole numbers and text were appended.

        A list of floats holds statistics, such as losses, which training may go on to read.
        """
        return False


class DictSnapshot(Snapshot):
    """A dictionary, which may be an object's attributes."""

    __slots__ = ("base", "keys", "mapping", "values")

    def __init__(self, mapping: dict[Any, Any]) -> None:
        # A subclass's own methods may forbid writing, or do more than write.
        self.base: Any = OrderedDict if isinstance(mapping, OrderedDict) else dict
        self.mapping = mapping
        self.keys = tuple(self.base.keys(mapping))
        self.values = tuple(self.base.values(mapping))

    def has_changed(self) -> bool:
        if dict.__len__(self.mapping) != len(self.keys):
            return True
        return bool(self.keys) and not (
            _identical(self.base.values(self.mapping), self.values)
            and _identical(self.base.keys(self.mapping), self.keys)
        )

    def restore(self) -> None:
        if not _identical(self.base.keys(self.mapping), self.keys):
            self.base.clear(self.mapping)  # a key is gone, or the order has changed
        for key in tuple(self.base.keys(self.mapping))[len(self.keys) :]:
            self.base.__delitem__(self.mapping, key)
        for key, value in zip(self.keys, self.values, strict=True):
            self.base.__setitem__(self.mapping, key, value)

    def change_is_plain(self) -> bool:
        return _additions_are_plain(self.base.values(self.mapping), self.values)


class CollectionSnapshot(Snapshot):
    """A list, a deque or a set."""

    __slots__ = ("base", "collection", "items")

    def __init__(self, collection: Any) -> None:
        self.base: Any = next(base for base in (list, deque, set) if isinstance(collection, base))
        self.collection = collection
        self.items = tuple(self._now())

    def _now(self) -> Iterable[Any]:
        return self.base.__iter__(self.collection)

    def has_changed(self) -> bool:
        if self.base is set:
            return set(self._now()) != set(self.items)
        same_length = self.base.__len__(self.collection) == len(self.items)
        return not (same_length and _identical(self._now(), self.items))

    def restore(self) -> None:
        self.base.clear(self.collection)
        refill = set.update if self.base is set else self.base.extend
        refill(self.collection, self.items)

    def change_is_plain(self) -> bool:
        return _additions_are_plain(self._now(), self.items)

    def is_longer_log(self) -> bool:
        return (
            self.base is list
            and len(self.collection) > len(self.items)
            and _identical(self._now(), self.items)
            and self.change_is_plain()
            and not any(map(_holds_floats, self.collection[len(self.items) :]))
        )


class EmptySnapshot(Snapshot):
    """Several containers that hold nothing. Every module has a dozen, for its hooks."""

    __slots__ = ("containers",)

    def __init__(self, containers: list[Any]) -> None:
        self.containers = containers

    def has_changed(self) -> bool:
        return any(self.containers)

    def restore(self) -> None:
        for container in self.containers:
            container.clear()


class VariableSnapshot(Snapshot):
    """One name: a global variable, a closure's cell, a slot or an attribute of a class."""

    __slots__ = ("read", "value", "write")

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self.read = read
        self.write = write
        self.value = read()

    def has_changed(self) -> bool:
        return self.read() is not self.value

    def restore(self) -> None:
        if self.has_changed():
            self.write(self.value)

    def change_is_plain(self) -> bool:
        return is_plain(self.read())


class ClassSnapshot(Snapshot):
    """Which attributes a class has. Their values are variables."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.names = set(vars(cls))

    def _added(self) -> list[str]:
        # Python adds names of its own, for one when an instance is first copied.
        return [name for name in vars(self.cls).keys() - self.names if not name.startswith("__")]

    def has_changed(self) -> bool:
        return bool(self._added())

    def restore(self) -> None:
        for name in self._added():
            delattr(self.cls, name)


class BufferSnapshot(Snapshot):
    """A ``bytearray`` or an ``array.array``."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer
        self.values = copy.copy(buffer)

    def has_changed(self) -> bool:
        return bytes(self.buffer) != bytes(self.values)

    def restore(self) -> None:
        self.buffer[:] = self.values


class StreamSnapshot(Snapshot):
    """The place in an open file, and the content too if the file lives in memory."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream
        self.position = stream.tell()
        self.content = self._content()

    def _content(self) -> str | bytes | None:
        return self.stream.getvalue() if isinstance(self.stream, io.StringIO | io.BytesIO) else None

    def has_changed(self) -> bool:
        try:
            return self.stream.tell() != self.position or self._content() != self.content
        except OSError:  # a text file does not tell while it is iterated over
            return True

    def restore(self) -> None:
        if self._content() != self.content:
            self.stream.seek(0)
            self.stream.truncate()
            self.stream.write(self.content)
        self.stream.seek(self.position)


class ArraySnapshot(Snapshot):
    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.values = np.array(array, subok=False)

    def has_changed(self) -> bool:
        dtype = self.array.dtype
        if dtype.kind in "biuf" and dtype.itemsize <= 8:  # as bits, for NaN equals nothing
            bits = f"u{dtype.itemsize}"
            return not np.array_equal(np.asarray(self.array).view(bits), self.values.view(bits))
        return self.array.tobytes() != self.values.tobytes()

    def restore(self) -> None:
        np.copyto(self.array, self.values)


def _if_available(read: Callable[[Tensor], T], tensor: Tensor, otherwise: T) -> T:
    try:
        return read(tensor)
    except MissingInternal:
        return otherwise


def _has_plain_memory(tensor: Tensor) -> bool:
    is_plain_type = type(tensor) in (Tensor, torch.nn.Parameter)
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_plain_type and is_dense


def _bits(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(_INTEGER_OF_SIZE[tensor.element_size()])


class TensorSnapshot(Snapshot):
    """A tensor's memory, values, version, hooks and ``requires_grad``.

    The values are covered only once :meth:`copy_values` has been called. They are compared bit
    for bit, since a write through ``.data`` or through numpy does not raise the version.
    """

    def __init__(self, tensor: Tensor, name: str) -> None:
        self.tensor = tensor
        self.name = name
        self.memory = tensor.data  # an alias, which keeps to the memory if the tensor is rebound
        self.values: Tensor | None = None
        self.requires_grad = tensor.requires_grad
        self.is_leaf = tensor.is_leaf
        self.is_inference = tensor.is_inference()
        self.is_dense = _has_plain_memory(tensor)
        self.version = self._version()
        self.hooks = [dict(hooks) for hooks in self._hooks()]

    @property
    def nbytes(self) -> int:
        if not self.is_dense:
            return 0  # writes to it cannot be foreseen, so it counts as small enough to copy
        return self.memory.numel() * self.memory.element_size()

    def copy_values(self) -> None:
        self.values = self.memory.clone()

    def _hooks(self) -> list[dict[int, Any]]:
        if not self.requires_grad:
            return []
        kinds = (internals.gradient_hooks, internals.accumulation_hooks)
        return [_if_available(hooks, self.tensor, {}) for hooks in kinds]

    def _was_rebound(self) -> bool:
        if not self.is_dense or self.tensor.is_set_to(self.memory):
            return False
        return self.tensor.numel() + self.memory.numel() > 0

    def _version(self) -> int | None:
        return None if self.is_inference else _if_available(internals.version, self.tensor, None)

    def _version_has_moved(self) -> bool:
        return self._version() != self.version

    def was_written_unseen(self) -> bool:
        """Whether it was written while there was no copy of its values."""
        return self.values is None and self._version_has_moved()

    def has_changed(self) -> bool:
        if self._version_has_moved() or self._was_rebound():
            return True
        if self.tensor.requires_grad != self.requires_grad or self._hooks() != self.hooks:
            return True
        if self.values is None or not self.is_dense:
            return False
        return not torch.equal(_bits(self.memory), _bits(self.values.to(self.memory.device)))

    @property
    def takes_plain_copy(self) -> bool:
        """Whether ``memory.copy_(values)`` is all that puts its values back."""
        if self.values is None or self.is_inference or self.memory.layout != torch.strided:
            return False
        return self.values.device == self.memory.device and 0 not in self.memory.stride()

    def restore(self, *, values_too: bool = True) -> None:
        if self._was_rebound():
            self.tensor.data = self.memory
        if self.values is not None and values_too:
            with torch.inference_mode() if self.is_inference else nullcontext():
                self._write_values(self.values)
        if self.is_leaf and not self.tensor.is_leaf:  # a value with a graph was written into it
            self.tensor.detach_()
        if self.tensor.requires_grad != self.requires_grad:
            self.tensor.requires_grad_(self.requires_grad)
        for now, before in zip(self._hooks(), self.hooks, strict=True):
            now.clear()
            now.update(before)
        if self.version is not None and self.values is not None:
            # The values are those of this version again, so a pending backward pass stays valid.
            with suppress(MissingInternal):
                internals.set_version(self.tensor, self.version)

    def _write_values(self, values: Tensor) -> None:
        if self.memory.layout != torch.strided:  # its alias does not follow a change of pattern
            with torch.no_grad():
                self.tensor.copy_(values)
            return
        # Along an expanded axis all entries are one, and torch refuses to write them all.
        distinct = tuple(slice(None) if step else slice(1) for step in self.memory.stride())
        self.memory[distinct].copy_(values[distinct])


def restore_together(snapshots: Iterable[Snapshot]) -> None:
    """One operator writes all tensors of a type, such as the statistics of every BatchNorm."""
    alike: dict[Any, list[Any]] = defaultdict(list)
    for snapshot in snapshots:
        if isinstance(snapshot, TensorSnapshot) and snapshot.takes_plain_copy:
            alike[snapshot.memory.device, snapshot.memory.dtype].append(snapshot)
            snapshot.restore(values_too=False)
        else:
            snapshot.restore()
    for group in alike.values():
        torch._foreach_copy_([each.memory for each in group], [each.values for each in group])
