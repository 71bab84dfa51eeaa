"""Register the stand-in with torch: each operator checks the rules and runs on the host."""

import warnings
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from weakref import WeakValueDictionary

import torch
from torch.utils import backend_registration

from tests.standin import autocast, cells, rules
from tests.standin.memory import (
    NAME,
    aten,
    by_host_kernel,
    by_sparse_host_kernel,
    follow,
    is_on_device,
    on_device,
    on_host,
    storage_on_device,
)

_HostGenerator = torch.Generator
_generator = _HostGenerator()  # the device's global one
_device_generators = WeakValueDictionary()  # all others, by address
# These read no entry:
_VIEWS = "as_strided view _reshape_alias unfold view_as_real view_as_complex is_set_to set_".split()
_SPARSE_VIEWS = """_sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _indices
    _values indices values sparse_dim dense_dim _nnz is_coalesced _coalesced_ clone""".split()
# Torch would hand these to a kernel that a backend must write itself.
_OVERRIDDEN = ["convolution", "convolution_backward"]


class _Module:
    """What ``torch.standin`` has beyond the module that torch gives a backend in Python."""

    def get_rng_state(self, device=None):
        return _generator.get_state()

    def set_rng_state(self, state, device=None):
        _generator.set_state(state)

    def manual_seed_all(self, seed):
        _generator.manual_seed(seed)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]

    def device(self, index):
        return nullcontext()

    def synchronize(self, device=None):
        rules.note_synchronisation()


class _DeviceGenerator(_HostGenerator):
    """It reaches an operator as another Python object, so it is known by its address."""

    def __init__(self):
        _device_generators[self._cdata] = self

    @property
    def device(self):
        return torch.device(NAME, 0)


class _EitherGenerator(type):
    """A backend in Python cannot make generators, so this takes the place of torch's class."""

    def __call__(cls, device="cpu"):
        return _DeviceGenerator() if str(device).startswith(NAME) else _HostGenerator(device)

    def __instancecheck__(cls, value):
        return isinstance(value, _HostGenerator)


@contextmanager
def _own_random_numbers(generator):
    if generator is not None and generator._cdata not in _device_generators:
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    hosts_state = torch.default_generator.get_state()
    torch.default_generator.set_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts_state)


def _mapped(function, value):
    if isinstance(value, list | tuple):
        return type(value)(_mapped(function, entry) for entry in value)
    return function(value)


@cache
def _tensor_places(operator):
    if torch._C._should_allow_numbers_as_tensors(operator.overloadpacket.__name__):
        return []
    return [i for i, each in enumerate(operator._schema.arguments) if str(each.type) == "Tensor"]


def _with_tensors_for_numbers(operator, args):
    """A number that torch has wrapped as a tensor reaches Python as a number again."""
    args = list(args)
    for i in _tensor_places(operator):
        if i < len(args) and isinstance(args[i], int | float):
            dtype = torch.result_type(rules.tensors_in(args)[0], args[i])
            args[i] = torch.tensor(args[i], dtype=dtype, device="cpu")
    return args


def _run(operator, *args, **kwargs):
    aliases = {}  # by the id of the host's tensor: itself, and the device's

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not is_on_device(value):
            return value
        host = on_host(value)
        aliases[id(host)] = host, value
        return host

    def to_device(value):
        if not isinstance(value, torch.Tensor):
            return value
        rules.check_result(value)
        if id(value) not in aliases:
            return on_device(value)
        tensor = aliases[id(value)][1]
        follow(tensor, value)  # it may have been resized
        return tensor

    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    with torch._C.DisableTorchFunction():
        rules.check_call(operator, args, kwargs)
        host_kwargs = {name: _mapped(to_host, value) for name, value in kwargs.items()}
        with _own_random_numbers(kwargs.get("generator")) if is_random else nullcontext():
            host_args = _with_tensors_for_numbers(operator, _mapped(to_host, args))
            result = cells.KERNELS.get(operator, operator)(*host_args, **host_kwargs)
        return _mapped(to_device, result)


def _copy(target, source, non_blocking=False):
    with torch._C.DisableTorchFunction():
        if target.is_cpu or (source.is_cpu and not non_blocking):
            rules.note_synchronisation()
        hosts = [on_host(tensor) if is_on_device(tensor) else tensor for tensor in (target, source)]
        hosts[0].copy_(hosts[1])
    return target


def _clone_storage(storage):
    """Torch's own method would ask for the device's allocator, and there is none."""
    if storage.device.type != NAME:
        return super(torch.UntypedStorage, storage).clone()
    return storage_on_device(storage.host.clone())


def _load_storage(memory, location):
    return storage_on_device(memory) if location.startswith(NAME) else None


def _have_one_layout(one, other):
    return one.layout == other.layout


def _unseen(function, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        return function(*args, **kwargs)


def _operators(*backends):
    """Those with a kernel of their own on one of these, as overloads."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name in torch._C._dispatch_get_all_op_names():
        packet, _, overload = name.removeprefix("aten::").partition(".")
        if not name.startswith("aten::") or has_kernel(name, "CompositeImplicitAutograd"):
            continue
        if packet in _OVERRIDDEN or any(has_kernel(name, backend) for backend in backends):
            yield packet, getattr(getattr(aten, packet), overload or "default")


@cache
def install():
    """Returns the device. It stays registered for the life of the process."""
    if not hasattr(backend_registration, "_setup_privateuseone_for_python_backend"):
        raise RuntimeError("The stand-in needs a newer torch, which allows backends in Python.")
    module = type("Module", (_Module, backend_registration._DummyBackendModule), {})
    backend_registration._setup_privateuseone_for_python_backend(NAME, module())
    torch.autograd.set_multithreading_enabled(False)
    torch.Generator = _EitherGenerator("Generator", (), {})
    torch.UntypedStorage.clone = _clone_storage
    torch.serialization.register_package(1, lambda storage: None, _load_storage)
    library, fallbacks = (torch.library.Library(name, "IMPL") for name in ("aten", "_"))
    install.libraries = library, fallbacks  # whose kernels last as long as they do
    autocast.register(library, fallbacks)
    with warnings.catch_warnings(action="ignore"):
        for packet, operator in _operators("CPU", "CUDA"):
            kernel = partial(_unseen, by_host_kernel) if packet in _VIEWS else _run
            library.impl(operator, partial(kernel, operator), "PrivateUse1")
        for packet, operator in _operators("SparseCPU"):
            kernel = partial(_unseen, by_sparse_host_kernel) if packet in _SPARSE_VIEWS else _run
            library.impl(operator, partial(kernel, operator), "SparsePrivateUse1")
        library.impl(aten.copy_.default, _copy, "PrivateUse1")
        # So that a module keeps its parameters when it is moved, as it does on a GPU.
        for key in ("PrivateUse1", "AutogradPrivateUse1"):
            library.impl("_has_compatible_shallow_copy_type", _have_one_layout, key)
    return torch.device(NAME, 0)
