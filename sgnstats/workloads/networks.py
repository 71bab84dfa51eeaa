"""Networks for rows of features and for images."""

from itertools import pairwise

from torch import nn

BASE_WIDTH = 8  # at which the mean-field scaling is He's start with one learning rate


def relu_net(widths: list[int], *, bias: bool = True, dropout: float = 0.0) -> nn.Sequential:
    """Linear layers between the given widths, with a ReLU after each but the last."""
    layers: list[nn.Module] = [nn.Flatten()]
    for fan_in, fan_out in pairwise(widths):
        if len(layers) > 1:
            layers += [nn.ReLU(), *([nn.Dropout(dropout)] if dropout else [])]
        layers.append(nn.Linear(fan_in, fan_out, bias=bias))
    return nn.Sequential(*layers)


def make_mean_field(net: nn.Sequential, width: int) -> dict[str, float]:
    """Start a ReLU net afresh in the mean-field scaling, and return each parameter's rate factor.

    There a unit takes the mean (1/n) Σ W_ij x_j over the n units below it, W starts at order 1, and
    its rate is n² between hidden layers and n elsewhere, so that it moves by order 1 at any width.
    The net stores W / n, which turns those rates into n (first layer and hidden biases), 1 (between
    hidden layers) and 1 / n (last layer).
    """
    ratio = width / BASE_WIDTH
    layers = {name: layer for name, layer in net.named_children() if isinstance(layer, nn.Linear)}
    factors = {}
    for position, (name, layer) in enumerate(layers.items()):
        fan_in_ratio = ratio if position > 0 else 1.0
        fan_out_ratio = ratio if position < len(layers) - 1 else 1.0
        nn.init.normal_(layer.weight, std=(2 / layer.in_features / fan_in_ratio) ** 0.5)
        factors[f"{name}.weight"] = fan_out_ratio / fan_in_ratio
        if layer.bias is not None:
            # Means of centred weights vanish with width, and only the biases keep units apart.
            nn.init.normal_(layer.bias, std=0.1)
            factors[f"{name}.bias"] = fan_out_ratio
    return factors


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
