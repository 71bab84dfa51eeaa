"""What the variables of the examples should be, from their gradients written out in float64."""

import copy
from itertools import combinations

import numpy as np
import torch

from tests.capture.calls import capture
from tests.oracle import wide

GROUP = 16


def seeded_order(n, seed=0):
    return np.random.default_rng([seed, 2]).choice(n, n, replace=False)


def measured(model, data, *loss_fn, **options):
    return capture(model, data, *loss_fn, **{"n_draws": 4, "group_by": "parameter", **options})


def assert_examples(noise, model, rows, ids, rtol=1e-4):
    """``rows`` are the flat gradients of the examples ``ids``, in the order of measuring."""
    assert "example_norm" in noise, noise.attrs["example_reason"]
    np.testing.assert_array_equal(noise["example"], np.sort(ids))
    noise = noise.sel(example=ids)
    norms = np.linalg.norm(rows, axis=1)
    np.testing.assert_allclose(noise["example_norm"], norms, rtol=rtol)
    ends = np.cumsum([p.numel() for p in model.parameters() if p.requires_grad])
    layers = np.split(rows, ends[:-1], axis=1)
    layer_norms = np.stack([np.linalg.norm(layer, axis=1) for layer in layers], axis=1)
    floor = rtol / 50 * norms.max()  # for a gradient that is zero by symmetry
    np.testing.assert_allclose(noise["example_layer_norm"], layer_norms, rtol=rtol, atol=floor)

    groups = [range(len(rows))[start : start + GROUP] for start in range(0, len(rows), GROUP)]
    i, j = np.array([pair for group in groups for pair in combinations(group, 2)]).T
    variances = [np.var((part[i] * part[j]).sum(1), ddof=1) for part in (rows, *layers)]
    np.testing.assert_allclose(noise["product_variance"], variances[0], rtol=rtol)
    np.testing.assert_allclose(
        noise["layer_product_variance"], variances[1:], rtol=4 * rtol, atol=floor**4
    )

    n_pilot = len(rows) // 4
    largest = rows[np.argsort(-norms[:n_pilot])[:GROUP]]
    axes = np.linalg.svd(largest, full_matrices=False)[2][:3]
    along = largest @ axes.T
    axes *= np.sign(along[abs(along).argmax(0), range(len(axes))])[:, None]
    np.testing.assert_array_equal(noise["held_out"], np.sort(ids[n_pilot:]))
    np.testing.assert_allclose(
        noise["example_projection"].sel(held_out=ids[n_pilot:]),
        rows[n_pilot:] @ axes.T,
        atol=rtol * norms.max(),
    )


def hooked_terms(model, loss_fn, batch, scale):
    """Each example's term: every module is run again, on its input, for that example's δ alone."""
    model = copy.deepcopy(model).cpu().double()
    owners = [module for module in model.modules() if list(module.parameters(recurse=False))]
    calls = []
    handles = [
        module.register_forward_hook(lambda m, x, y: calls.append((m, x[0].detach(), y)))
        for module in owners
    ]
    x, y = map(wide, batch)
    loss = copy.deepcopy(loss_fn).double()(model(x), y)
    deltas = torch.autograd.grad(loss * scale, [output for _, _, output in calls])
    for handle in handles:
        handle.remove()
    rows = []
    for i in range(len(y)):
        own = sum(
            (m(x)[i] * delta[i]).sum() for (m, x, _), delta in zip(calls, deltas, strict=True)
        )
        parts = torch.autograd.grad(own, list(model.parameters()))
        rows.append(torch.cat([part.flatten() for part in parts]))
    return torch.stack(rows).numpy()


def terms_in_order(model, loss_fn, data, size, scale=None):
    """The terms of all examples, from batches that are cut from the seeded order."""
    n = len(data[0])
    batches = np.resize(seeded_order(n), (-(-n // size), size))
    terms = [
        hooked_terms(model, loss_fn, [part[batch] for part in data], scale or size)
        for batch in batches
    ]
    return np.concatenate(terms)[:n]
