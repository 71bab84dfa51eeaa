"""Plain kernels for operators that only CUDA, ROCm or Apple's GPUs have.

Each follows the operator's schema and calls what the host does for the same layer. Autograd makes
the device's own nodes for them, so the rules for those run on real numbers.
"""

import warnings
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch.library import _scoped_library

from tests.standin import cells

aten = torch.ops.aten
LSTM, GRU = 2, 3  # as cuDNN and MIOpen number them
_POOL_DEFAULTS = (None, [], 0, 1, False)


def _nothing(dtype=torch.uint8):
    return torch.empty(0, dtype=dtype)


def _linear(x, weight, bias=None):
    product = x @ weight.t()
    return (product if bias is None else product + bias).clone()


def _linear_backward(x, delta, weight, wanted):
    rows = delta.reshape(-1, len(weight))
    return delta @ weight, rows.T @ x.reshape(len(rows), -1), rows.sum(0) if wanted[2] else None


def _max_pool(*arguments):
    return aten.max_pool2d_with_indices(*arguments)[0]


def _max_pool_backward(delta, x, *settings):
    _, places = aten.max_pool2d_with_indices(x, *settings)
    size, stride, padding, dilation, rounds_up = (*settings, *_POOL_DEFAULTS[len(settings) :])
    return aten.max_pool2d_with_indices_backward(
        delta, x, size, stride, padding, dilation, rounds_up, places
    )


def _rms_norm(x, shape, weight, eps):
    inverse = (x.square().mean(tuple(range(-len(shape), 0)), keepdim=True) + (eps or 0)).rsqrt()
    return x * inverse * (1 if weight is None else weight), inverse


def _rms_norm_backward(*arguments):
    return torch._decomp.decomposition_table[aten._fused_rms_norm_backward.default](*arguments)


def _cudnn_batch_norm(*arguments):
    return *aten.native_batch_norm(*arguments), _nothing()


def _batch_norm_backward(x, delta, weight, mean, variance, saved_mean, inverse_std, eps, *_):
    statistics = mean, variance, saved_mean, inverse_std
    return aten.native_batch_norm_backward(delta, x, weight, *statistics, True, eps, [True] * 3)


def _attended(query, key, value, mask):
    """The attention, its weights and their log-sum-exp."""
    scores = query @ key.mT / query.shape[-1] ** 0.5 + (0 if mask is None else mask)
    return scores.softmax(-1) @ value, scores.softmax(-1), scores.logsumexp(-1)


def _fused_attention(query, key, value, mask=None, *_, **__):
    output, _, log_sum = _attended(query, key, value, mask)
    seeds = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64)
    return output, log_sum, None, None, query.shape[-2], key.shape[-2], *seeds, _nothing()


def _flash_attention(query, key, value, *_, **__):
    return _fused_attention(query, key, value)


def _efficient_attention(*arguments, **options):
    results = _fused_attention(*arguments, **options)
    return *results[:2], *results[6:8]


def _efficient_attention_backward(delta, query, key, value, mask, output, *_, **__):
    _, weights, _ = _attended(query, key, value, mask)
    of_scores = weights * (delta @ value.mT - (delta * output).sum(-1, keepdim=True))
    scaled = of_scores / query.shape[-1] ** 0.5
    return scaled @ key, scaled.mT @ query, weights.mT @ delta, of_scores


def _mps_attention(query, key, value, mask=None, *_, **__):
    return _attended(query, key, value, mask)[:2]


def _recurrent(x, weights, hidden, cell, mode, n_layers, batch_first, both_ways, sizes):
    layer = torch.lstm if mode == LSTM else torch.gru
    state = (hidden, cell) if mode == LSTM else hidden
    settings = state, weights, True, n_layers, 0.0, False, both_ways
    with torch.no_grad():
        results = (
            layer(x, torch.tensor(sizes), *settings) if sizes else layer(x, *settings, batch_first)
        )
    return *results, *[_nothing(x.dtype)] * (3 - len(results))


def _cudnn_rnn(x, weights, _, flat, hidden, cell, mode, size, __, n_layers, first, *others):
    _, _, both_ways, sizes, _ = others
    results = _recurrent(x, weights, hidden, cell, mode, n_layers, first, both_ways, sizes)
    return *results, x.new_zeros(9, dtype=torch.uint8), x.new_zeros(9)


def _cudnn_rnn_backward(x, weights, _, __, hidden, cell, ___, *others):
    """Like cuDNN's, it uses up the reserve."""
    *deltas, mode, _, _, n_layers, first, _, _, both_ways, _, _, reserve, _ = others
    assert not reserve.any(), "the reserve is used up"
    reserve.fill_(1)
    states = [hidden, cell] if mode == LSTM else [hidden]
    settings = True, n_layers, 0.0, False, both_ways, first
    of_x, of_states, of_weights = _recurrent_backward(deltas, x, states, weights, settings)
    return of_x, *of_states, *[None] * (2 - len(states)), of_weights


def _miopen_rnn(x, weights, stride, hidden, cell, mode, size, *others):
    return _cudnn_rnn(x, weights, stride, None, hidden, cell, mode, size, 0, *others)


def _lstm_mps(x, states, weights, _, n_layers, dropout, train, both_ways, first):
    results = _recurrent(x, weights, *states, LSTM, n_layers, first, both_ways, [])
    return *results, *(torch.zeros(9) for _ in range(3))


def _lstm_mps_backward(of_output, of_hidden, of_cell, _, __, x, ___, states, weights, *settings):
    return _recurrent_backward((of_output, of_hidden, of_cell), x, states, weights, settings)


def _recurrent_backward(deltas, x, states, weights, settings):
    """Two states are an LSTM's, and one a GRU's."""
    leaves = [tensor.detach().cpu().requires_grad_() for tensor in (x, *states, *weights)]
    end = 1 + len(states)
    layer, state = (torch.lstm, leaves[1:end]) if len(states) == 2 else (torch.gru, leaves[1])
    with _with_autograd():
        pairs = zip(layer(leaves[0], state, leaves[end:], *settings), deltas, strict=False)
        total = sum((result * delta.cpu()).sum() for result, delta in pairs if delta is not None)
        gradients = [gradient.to(x.device) for gradient in torch.autograd.grad(total, leaves)]
    return gradients[0], gradients[1:end], gradients[end:]


@contextmanager
def _with_autograd():
    """A kernel runs below it."""
    nothing = torch._C.DispatchKeySet(torch._C.DispatchKey.Undefined)
    included = torch._C._dispatch_tls_local_include_set()
    autocast = nothing.add(torch._C.DispatchKey.AutocastCPU)
    autocast = autocast.add(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ForceDispatchKeyGuard(included, autocast), torch.enable_grad():
        yield


def _ctc(scores, targets, lengths, target_lengths, *_):
    losses = F.ctc_loss(scores, targets.long(), lengths, target_lengths, reduction="none")
    return losses, torch.zeros_like(scores)


def _declines(*_):
    return False


KERNELS = {
    **cells.KERNELS,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
    aten.miopen_batch_norm.default: aten.native_batch_norm,
    aten.miopen_batch_norm_backward.default: _batch_norm_backward,
    aten._scaled_dot_product_flash_attention.default: _flash_attention,
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
    aten._scaled_dot_product_efficient_attention_backward.default: _efficient_attention_backward,
    aten._scaled_dot_product_cudnn_attention.default: _fused_attention,
    aten._scaled_dot_product_fused_attention_overrideable.default: _fused_attention,
    aten._scaled_dot_product_attention_math_for_mps.default: _mps_attention,
    aten._cudnn_rnn.default: _cudnn_rnn,
    aten._cudnn_rnn_backward.default: _cudnn_rnn_backward,
    aten.miopen_rnn.default: _miopen_rnn,
    aten._lstm_mps.default: _lstm_mps,
    aten.lstm_mps_backward.default: _lstm_mps_backward,
    aten._cudnn_ctc_loss.default: _ctc,
    aten._use_cudnn_ctc_loss.default: _declines,
}
if hasattr(aten, "miopen_ctc_loss"):  # older releases of torch lack it
    KERNELS |= {aten.miopen_ctc_loss.default: _ctc, aten._use_miopen_ctc_loss.default: _declines}
# The host breaks these up. With a kernel of their own they stay whole, as they do on mps.
WHOLE = {
    aten.linear.default: _linear,
    aten.linear_backward.default: _linear_backward,
    aten.max_pool2d.default: _max_pool,
    aten.max_pool2d_backward.default: _max_pool_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
}


@contextmanager
def registered(kernels, backend="CPU"):
    with _scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # of a kernel that is replaced
            for operator, kernel in kernels.items():
                library.impl(operator, kernel, backend, allow_override=True)
        yield
