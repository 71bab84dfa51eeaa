"""Autocast on the stand-in: linear layers and attention in half precision, the loss in float32."""

from functools import partial

import torch

from tests.standin.memory import NAME, aten


def _in_half(operator, *args, **kwargs):
    dtype = torch.get_autocast_dtype(NAME)
    cast = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
    with torch.autocast(NAME, enabled=False):
        return operator(*cast, **kwargs)


def _loss_in_single(logits, *others):
    with torch.autocast(NAME, enabled=False):
        return aten.cross_entropy_loss(logits.float(), *others)


def register(library, fallbacks):
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for operator in (aten.linear.default, aten.scaled_dot_product_attention.default):
        library.impl(operator, partial(_in_half, operator), "AutocastPrivateUse1")
    library.impl("cross_entropy_loss", _loss_in_single, "AutocastPrivateUse1")
