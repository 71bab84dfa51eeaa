"""What the stand-in lacks of a GPU: autocast, and the operators that only CUDA or mps runs.

Each operator has torch's own autograd node, over a kernel that is written here.
"""

import warnings
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch.library import _scoped_library

from tests.device import DEVICE, IS_STAND_IN, NAME

aten = torch.ops.aten
needs_float64 = pytest.mark.skipif(NAME.endswith("mps"), reason="the device has no float64")
needs_a_scaler = pytest.mark.skipif(
    NAME == "standin-mps", reason="torch's GradScaler takes float64 on any device but mps itself"
)


def _in_half(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(DEVICE.type)
    cast = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    with torch.autocast(DEVICE.type, enabled=False):
        return operator(*cast, **kwargs)


def _loss_in_single(logits, *others):
    with torch.autocast(DEVICE.type, enabled=False):
        return aten.cross_entropy_loss(logits.float(), *others)


@pytest.fixture(autouse=True)
def autocast_on_the_stand_in():
    with _scoped_library("_", "IMPL") as others, _scoped_library("aten", "IMPL") as library:
        if IS_STAND_IN:
            others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
            for operator in (aten.linear.default, aten.scaled_dot_product_attention.default):
                library.impl(operator, partial(_in_half, operator), "AutocastPrivateUse1")
            library.impl("cross_entropy_loss", _loss_in_single, "AutocastPrivateUse1")
        yield


def _linear(x, weight, bias=None):
    return x @ weight.T + (0 if bias is None else bias)


def _linear_backward(x, delta, weight, _):
    rows = delta.reshape(-1, len(weight))
    return delta @ weight, rows.T @ x.reshape(len(rows), -1), rows.sum(0)


def _rms_norm(x, shape, weight, eps):
    inverse = (x.square().mean(-1, keepdim=True) + (eps or torch.finfo().eps)).rsqrt()
    return x * inverse * weight, inverse


def _rms_norm_backward(delta, x, shape, inverse, weight, _):
    normalised = x * inverse
    weighted = delta * weight
    along = normalised * (weighted * normalised).mean(-1, keepdim=True)
    return (weighted - along) * inverse, (delta * normalised).sum_to_size(weight.shape)


def _batch_norm(x, *others):
    return *aten.native_batch_norm(x, *others), x.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(x, delta, weight, mean, variance, *saved):
    *moments, eps, _ = saved
    return aten.native_batch_norm_backward(
        delta, x, weight, mean, variance, *moments, True, eps, [True] * 3
    )


def _attention_weights(query, key, bias):
    return (query @ key.mT / query.shape[-1] ** 0.5 + bias).softmax(-1)


def _attention(query, key, value, bias, *_, **__):
    unused = [query.new_zeros(()) for _ in range(3)]
    return _attention_weights(query, key, bias) @ value, *unused


def _attention_backward(delta, query, key, value, bias, output, *_, **__):
    weights = _attention_weights(query, key, bias)
    of_scores = weights * (delta @ value.mT - (delta * output).sum(-1, keepdim=True))
    scaled = of_scores / query.shape[-1] ** 0.5
    return scaled @ key, scaled.mT @ query, weights.mT @ delta, of_scores


def _lstm(x, states, weights, *settings):
    with torch.no_grad():
        results = torch.lstm(x, states, weights, *settings)
    return *(result.clone() for result in results), *(x.new_zeros(()) for _ in range(3))


def _lstm_backward(of_output, of_hidden, of_cell, _, __, x, ___, states, weights, *settings):
    leaves = [tensor.detach().cpu().requires_grad_() for tensor in (x, *states, *weights)]
    with _with_autograd():
        results = torch.lstm(leaves[0], leaves[1:3], leaves[3:], *settings)
        deltas = zip(results, (of_output, of_hidden, of_cell), strict=True)
        total = sum((result * delta.cpu()).sum() for result, delta in deltas if delta is not None)
        gradients = [gradient.to(DEVICE) for gradient in torch.autograd.grad(total, leaves)]
    return gradients[0], gradients[1:3], gradients[3:]


@contextmanager
def _with_autograd():
    """A kernel runs below it."""
    nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    included = torch._C._dispatch_tls_local_include_set()
    autocast = nothing.add(torch._C.DispatchKey.AutocastCPU)
    autocast = autocast.add(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ForceDispatchKeyGuard(included, autocast), torch.enable_grad():
        yield


_KERNELS = {
    "linear": _linear,
    "linear_backward": _linear_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_efficient_attention": _attention,
    "_scaled_dot_product_efficient_attention_backward": _attention_backward,
    "_lstm_mps": _lstm,
    "lstm_mps_backward": _lstm_backward,
}


@pytest.fixture
def fused_kernels():
    """On the stand-in, ``nn.Linear`` then runs as on mps, and the other operators can be called."""
    if not IS_STAND_IN:
        pytest.skip("a real device has its own kernels")
    with _scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for name, kernel in _KERNELS.items():
                library.impl(name, kernel, "PrivateUse1", allow_override=True)
        yield
