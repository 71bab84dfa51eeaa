"""How most tests call a capture."""

import numpy as np
import torch
from torch import nn

import sgnstats as sgn
from tests.device import DEVICE

CE = nn.CrossEntropyLoss()
PATHS = ["gram", "factored", "vectorised", "loop"]


def capture(model, data, loss_fn=CE, **options):
    return sgn.capture_noise(
        model.to(DEVICE), loss_fn, data, **{"batch_size": 6, "rng": 0, **options}
    )


def assert_as_backward(build, **options):
    """Compare a capture with ``.backward()`` in float64, each batch on a newly built model.

    ``build(dtype)`` returns the model, the loss and the data, with hooks, closures and all.
    """

    def built(dtype):
        torch.manual_seed(0)
        model, loss_fn, data = build(dtype)
        return (
            model,
            loss_fn,
            [part.to(dtype) if part.is_floating_point() else part for part in data],
        )

    def gradient(batch):
        model, loss_fn, (x, y) = built(torch.float64)
        loss_fn(model(x[batch]), y[batch]).backward()
        trained = [p for p in model.parameters() if p.requires_grad]
        parts = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        return [(torch.view_as_real(g) if g.is_complex() else g).flatten() for g in parts]

    model, loss_fn, data = built(torch.float32)
    options = {"batch_size": 8, "n_draws": 300, "rng": 0, "group_by": "parameter", **options}
    noise = sgn.capture_noise(model.to(DEVICE), loss_fn, tuple(data), **options)
    rows = [gradient(torch.as_tensor(batch).long()) for batch in noise["batch"].values]
    drawn = [torch.stack(parts) for parts in zip(*rows, strict=True)]
    if noise.attrs["reference"] == "draws":
        centres = [part.mean(0) for part in drawn]
    else:  # the batches of an epoch, at their real size, average to the expected gradient
        epoch = [
            gradient(batch) for batch in torch.arange(len(data[0])).split(options["batch_size"])
        ]
        centres = [torch.stack(parts).mean(0) for parts in zip(*epoch, strict=True)]
    layers = torch.stack([(g - c).norm(dim=1) for g, c in zip(drawn, centres, strict=True)], 1)
    norm = layers.norm(dim=1)
    np.testing.assert_allclose(noise["norm"], norm, rtol=1e-4)
    np.testing.assert_allclose(
        noise["layer_norm"], layers, rtol=1e-4, atol=1e-5 * float(norm.max())
    )
    return noise
