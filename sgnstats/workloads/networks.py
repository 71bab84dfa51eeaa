"""Networks for rows of features and for images."""

from itertools import pairwise

from torch import nn


def relu_net(widths: list[int], *, bias: bool = True, dropout: float = 0.0) -> nn.Sequential:
    """Linear layers between the given widths, with a ReLU after each but the last."""
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise(widths):
        if len(layers) > 1:
            layers += [nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
        layers.append(nn.Linear(fan_in, fan_out, bias=bias))
    return nn.Sequential(*layers)


def lenet(
    shape: tuple[int, ...], n_outputs: int, *, bias: bool = True, dropout: float = 0.0
) -> nn.Sequential:
    """LeNet-5 with ReLUs and max-pooling. Images under 16 pixels keep their size in both convolutions."""
    if len(shape) != 3 or min(shape[1:]) < 4:
        raise ValueError(
            f"lenet needs images of at least 4 by 4 pixels; an input has shape {shape}."
        )
    first, second = (2 if min(shape[1:]) < limit else 0 for limit in (32, 16))
    height, width = (((side + 2 * first - 4) // 2 + 2 * second - 4) // 2 for side in shape[1:])
    return nn.Sequential(
        nn.Conv2d(shape[0], 6, 5, padding=first, bias=bias),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(6, 16, 5, padding=second, bias=bias),
        nn.ReLU(),
        nn.MaxPool2d(2),
        *relu_net([16 * height * width, 120, 84, n_outputs], bias=bias, dropout=dropout),
    )
