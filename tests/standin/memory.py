"""One piece of the host's memory, seen as a tensor of the host or of the stand-in."""

import torch

NAME = "standin"
_CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_SPARSE_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.SparseCPU)
aten = torch.ops.aten


def is_on_device(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def by_host_kernel(operator, *args, **kwargs):
    """Run the CPU's kernel on the tensors themselves. That is right if it reads no entry."""
    return operator.redispatch(_CPU_KERNEL, *args, **kwargs)


def by_sparse_host_kernel(operator, *args, **kwargs):
    return operator.redispatch(_SPARSE_KERNEL, *args, **kwargs)


def on_host(tensor):
    if tensor.is_sparse:
        parts = on_host(tensor._indices()), on_host(tensor._values())
        return _sparse_like(tensor, parts)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(tensor.untyped_storage().host, *_layout(tensor))
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def on_device(host):
    if host.is_sparse:
        parts = on_device(host._indices()), on_device(host._values())
        return _sparse_like(host, parts)
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype)
    follow(tensor, host)
    return tensor


def storage_on_device(memory):
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.host = memory  # which keeps it alive
    return storage


def follow(tensor, host):
    """Give ``tensor`` the memory and the shape that ``host`` has now."""
    memory = host.untyped_storage()
    storage = tensor.untyped_storage()
    is_same = getattr(storage, "host", None) is memory and storage.nbytes() == memory.nbytes()
    if not is_same:
        storage = storage_on_device(memory)
    if not is_same or _layout(tensor) != _layout(host):
        by_host_kernel(aten.set_.source_Storage_storage_offset, tensor, storage, *_layout(host))


def _sparse_like(tensor, parts):
    options = {"check_invariants": False, "is_coalesced": tensor.is_coalesced()}
    return torch.sparse_coo_tensor(*parts, tensor.shape, **options)


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()
