"""Find everything that the model, the loss and the data can reach, and take snapshots of it."""

import array
import io
import mmap
import re
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from enum import Enum, StrEnum
from functools import partial
from operator import setitem
from types import (
    BuiltinMethodType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, Sampler

from sgnstats.capture.isolation import code, proxies
from sgnstats.capture.isolation.randomness import Randomness
from sgnstats.capture.isolation.snapshots import (
    ABSENT,
    ATOMS,
    BufferSnapshot,
    ClassSnapshot,
    CollectionSnapshot,
    DictSnapshot,
    EmptySnapshot,
    Snapshot,
    StreamSnapshot,
    TensorSnapshot,
    VariableSnapshot,
)
from sgnstats.capture.isolation.threads import shared_with_threads
from sgnstats.tensors.generators import as_random_source

MOST_ENTERED = 10_000  # entries; the items of a longer container outside the model are not visited
_FEW = 256
_CONTAINERS = (dict, list, tuple, set, frozenset, deque)
_FUNCTIONS = (FunctionType, MethodType, BuiltinMethodType, MethodWrapperType, partial)
_NEVER_PROXIED = frozenset({*_CONTAINERS, *ATOMS, OrderedDict, Tensor, nn.Parameter})


class Owner(StrEnum):
    """Through whom an object was reached."""

    MODEL = "the model, the loss, the forward function, or any module"
    DATA = "the data, or any data set"
    SCRIPT = "a closure, a global variable or a class"


class Sealed:
    """An object that hands out only copies of what it holds, and so needs no watching."""


class Reach:
    """Walks through attributes, containers, closures and the global variables of users' code.

    Tensors and arrays are only listed: whether their values are copied depends on their size.
    """

    def __init__(self, randomness: Randomness, undo: ExitStack) -> None:
        self.snapshots: dict[Snapshot, Owner] = {}
        self.tensors: dict[TensorSnapshot, Owner] = {}
        self.arrays: list[tuple[np.ndarray, Owner]] = []
        self.shelves: list[Any] = []  # the containers that were too long to enter
        self.unguarded: list[Any] = []  # what cannot be rewound, and has no proxy in its place
        self.in_threads: list[Any] = []  # what the user's other threads work on
        self._randomness = randomness
        self._undo = undo
        self._seen: dict[Any, Any] = {}  # holds the objects, so that no id is used again
        self._without_grad: list[Tensor] = []
        undo.callback(_clear_grads, self._without_grad)
        self._shared = shared_with_threads()
        self._proxies: dict[int, proxies.Proxy | None] = {}
        self._pending: dict[Owner, list[tuple[Any, str, Owner]]] = {owner: [] for owner in Owner}

    def visit(self, roots: Mapping[Owner, Iterable[Any]]) -> None:
        for owner, values in roots.items():
            for value in values:
                self._reach(value, "", owner)
        # The script comes last, so that what the model or the data hold counts as theirs.
        data = self._pending[Owner.DATA]
        model = self._pending[Owner.MODEL]
        script = self._pending[Owner.SCRIPT]
        while due := data or model or script:
            value, name, owner = due.pop()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._open(value, name, owner)

    def _is_new(self, value: Any) -> bool:
        return type(value) not in ATOMS and id(value) not in self._seen

    def _reach(self, value: Any, name: Any, owner: Owner) -> None:
        if self._is_new(value):
            self._pending[owner].append((value, name, owner))

    def _hold(self, value: Any, name: Any, owner: Owner, replace: Callable[[Any], None]) -> None:
        """Reach ``value``, after putting a proxy in its place if it cannot be rewound."""
        if type(value) not in _NEVER_PROXIED and _needs_proxy(value):
            if id(value) not in self._proxies:
                self._proxies[id(value)] = proxies.proxy_for(value, str(name))
            proxy = self._proxies[id(value)]
            if proxy is not None:
                self._undo.callback(replace, value)
                replace(proxy)
                value = proxy
        self._reach(value, name, owner)

    def _open(self, value: Any, name: str, owner: Owner) -> None:
        kind = type(value)  # not isinstance, which a mock or a weak proxy would answer falsely
        if kind not in _NEVER_PROXIED and _needs_proxy(value) and proxies.is_one_shot(value):
            self.unguarded.append(value)
        if id(value) in self._shared:
            self.in_threads.append(value)
        if issubclass(kind, _CONTAINERS):
            self._open_container(value, name, owner)
            if kind not in _CONTAINERS and code.attributes_of(value):
                self._reach(vars(value), name, owner)
        elif issubclass(kind, Tensor):
            self._open_tensor(value, name, owner)
        elif issubclass(kind, np.ndarray):
            if value.flags.writeable and id(value) not in self._shared:
                self.arrays.append((value, owner))
            if value.dtype == object:
                self._reach(tuple(value.flat), name, owner)
        elif issubclass(kind, weakref.ref):
            self._reach(weakref.ref.__call__(value), name, owner)
        elif issubclass(kind, weakref.ProxyTypes):
            # A method that is looked up on the proxy is bound to the object itself.
            with suppress(ReferenceError, AttributeError):
                self._reach(value.__repr__.__self__, name, owner)
        elif issubclass(kind, threading.local):
            self._reach(vars(value), name, owner)
        elif issubclass(kind, proxies.Proxy):
            self.snapshots[DictSnapshot(vars(value))] = owner
        elif issubclass(kind, bytearray | array.array):
            self.snapshots[BufferSnapshot(value)] = owner
        elif issubclass(kind, io.IOBase):
            if proxies.can_rewind(value):
                self.snapshots[StreamSnapshot(value)] = owner
                self._undo.enter_context(proxies.kept_open(value))
        elif issubclass(kind, mmap.mmap):
            if not value.closed:
                self.snapshots[StreamSnapshot(value)] = owner
        elif issubclass(kind, _FUNCTIONS):
            self._open_function(value, owner)
        elif issubclass(kind, type):
            self._open_class(value)
        elif issubclass(kind, ModuleType):
            self._open_python_module(value)
        elif (source := as_random_source(value)) is not None:
            self._randomness.add(source, value)
        elif not _is_closed(value):
            self._open_object(value, name, owner)

    def _open_container(self, container: Any, name: str, owner: Owner) -> None:
        is_shared = id(container) in self._shared
        if len(container) > _FEW and _starts_with_record(container):
            owner = Owner.DATA if owner is Owner.MODEL else owner  # such as a trainer's test set
        if 0 < len(container) <= MOST_ENTERED or owner is Owner.MODEL:
            self._reach_items(container, name, owner, may_replace=not is_shared)
        elif isinstance(container, list | dict) and container:
            self.shelves.append(container)
        if is_shared:
            return
        if isinstance(container, dict):
            self.snapshots[DictSnapshot(container)] = owner
        elif not isinstance(container, tuple | frozenset):
            self.snapshots[CollectionSnapshot(container)] = owner

    def _reach_items(self, container: Any, name: str, owner: Owner, *, may_replace: bool) -> None:
        is_dict = isinstance(container, dict)
        may_replace &= is_dict or isinstance(container, list)
        for place, value in list(dict.items(container) if is_dict else enumerate(container)):
            if not self._is_new(value):
                continue
            its_name = place if is_dict else name
            if may_replace:
                self._hold(value, its_name, owner, partial(setitem, container, place))
            else:
                self._reach(value, its_name, owner)

    def _open_tensor(self, tensor: Tensor, name: str, owner: Owner) -> None:
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return  # it has no values
        snapshot = TensorSnapshot(tensor, name)
        if tensor.is_leaf and tensor.grad is not None:
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        elif tensor.is_leaf:
            self._without_grad.append(tensor)
        self.tensors[snapshot] = owner
        if owner is not Owner.DATA:
            self._reach(vars(tensor), name, Owner.MODEL)
        for hooks in snapshot.hooks:
            for hook in hooks.values():
                self._reach(hook, name, Owner.MODEL)

    def _open_object(self, value: Any, name: str, owner: Owner) -> None:
        kind = type(value)
        if issubclass(kind, nn.Module | torch.optim.Optimizer):
            owner = Owner.MODEL
        elif issubclass(kind, Dataset):
            owner = Owner.DATA
        if (attributes := code.attributes_of(value)) is not None:
            if issubclass(kind, nn.Module):
                self._open_empty(attributes.values())
            self._reach(attributes, name, owner)
        for cls in kind.__mro__:
            if "__slots__" in vars(cls):
                for slot, member in vars(cls).items():
                    if isinstance(member, MemberDescriptorType):
                        self._attribute(value, slot, owner)
        if issubclass(kind, torch.jit.ScriptModule):
            self._open_compiled(value, name)
        self._reach(kind, name, Owner.SCRIPT)

    def _open_empty(self, values: Iterable[Any]) -> None:
        empty = {
            id(value): value
            for value in values
            if type(value) in (OrderedDict, dict, set)
            and not value
            and id(value) not in self._shared
        }
        self._seen.update(empty)
        self.snapshots[EmptySnapshot(list(empty.values()))] = Owner.MODEL

    def _open_compiled(self, module: Any, name: str) -> None:
        """TorchScript keeps attributes outside Python. Its code shows which ones it uses."""
        members = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        used = re.findall(r"self\.(\w+)", getattr(module, "code", ""))
        for attribute in dict.fromkeys([*dict(members), *used]):
            if not callable(getattr(module, attribute, None)):
                self._attribute(module, attribute, Owner.MODEL)
        self._reach(list(module.children()), name, Owner.MODEL)

    def _open_function(self, function: Any, owner: Owner) -> None:
        if isinstance(function, partial):
            self._reach((function.func, function.args, function.keywords), "", owner)
        elif not isinstance(function, FunctionType):
            self._reach(function.__self__, "", owner)
            self._reach(getattr(function, "__func__", None), "", owner)
        else:
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            for name, cell in cells:
                self._variable(
                    partial(_cell_value, cell), partial(_set_cell, cell), name, Owner.SCRIPT
                )
            settings = (function.__defaults__, function.__kwdefaults__, vars(function))
            self._reach(settings, function.__name__, Owner.SCRIPT)
            if code.is_users_file(function.__code__.co_filename):
                for name in code.global_names(function.__code__):
                    self._global(function.__globals__, name)

    def _open_class(self, cls: type) -> None:
        if not code.is_users_module(str(cls.__module__)) or issubclass(cls, Enum):
            return
        for name, member in list(vars(cls).items()):
            if isinstance(member, staticmethod | classmethod):
                self._reach(member.__func__, name, Owner.SCRIPT)
            elif isinstance(member, property):
                self._reach(member.fget, name, Owner.SCRIPT)
            elif isinstance(member, FunctionType):
                self._reach(member, name, Owner.SCRIPT)
            elif not name.startswith("__") and not hasattr(type(member), "__get__"):
                self._attribute(cls, name, Owner.SCRIPT)
        self.snapshots[ClassSnapshot(cls)] = Owner.SCRIPT
        self._reach(cls.__bases__, "", Owner.SCRIPT)

    def _open_python_module(self, module: ModuleType) -> None:
        if code.is_users_module(module.__name__):
            for name, value in list(vars(module).items()):
                if not (name.startswith("__") or isinstance(value, FunctionType)):
                    self._global(vars(module), name)

    def _global(self, namespace: dict[str, Any], name: str) -> None:
        if (id(namespace), name) in self._shared:
            self._reach(namespace.get(name), name, Owner.SCRIPT)
        elif (id(namespace), name) not in self._seen:
            self._seen[id(namespace), name] = namespace
            read = partial(namespace.get, name, ABSENT)
            self._variable(read, partial(_set_global, namespace, name), name, Owner.SCRIPT)

    def _attribute(self, holder: Any, name: str, owner: Owner) -> None:
        read = partial(getattr, holder, name, ABSENT)
        self._variable(read, partial(_set_attribute, holder, name), name, owner)

    def _variable(
        self, read: Callable[[], Any], write: Callable[[Any], None], name: str, owner: Owner
    ) -> None:
        self._hold(read(), name, owner, write)
        self.snapshots[VariableSnapshot(read, write)] = owner


def _starts_with_record(container: Any) -> bool:
    if not isinstance(container, list):
        return False
    return type(list.__getitem__(container, 0)) in (dict, tuple, list)


def _is_closed(value: Any) -> bool:
    """Whether ``value`` is a library's plumbing, such as an object that runs a thread."""
    kind = type(value)
    if issubclass(kind, nn.Module | Dataset | Sampler):
        return False
    if issubclass(kind, Sealed) or code.is_closed(str(kind.__module__)):
        return True
    if code.is_users_module(str(kind.__module__)):
        return False
    if proxies.is_loading(value):
        return True
    return any(
        issubclass(type(v), threading.Thread) for v in (code.attributes_of(value) or {}).values()
    )


def _needs_proxy(value: Any) -> bool:
    """Whether ``value`` can be advanced, with a state that no snapshot would cover."""
    kind = type(value)
    if issubclass(kind, proxies.Proxy):
        return False
    if issubclass(kind, (*proxies.QUEUES, io.IOBase)):
        return True
    if not hasattr(kind, "__next__") or kind.__module__ == "weakref":
        return False
    return code.attributes_of(value) is None or _is_closed(value)


def _clear_grads(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        tensor.grad = None


def _cell_value(cell: Any) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def _set_cell(cell: Any, value: Any) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _set_global(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is ABSENT:
        del namespace[name]
    else:
        namespace[name] = value


def _set_attribute(holder: Any, name: str, value: Any) -> None:
    if value is ABSENT:
        delattr(holder, name)
    else:
        setattr(holder, name, value)
