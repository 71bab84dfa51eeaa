"""From the inner products of the examples' gradients to the variables of the result."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.paths import gram_kernels
from sgnstats.capture.per_example.sample import ExampleSample
from sgnstats.capture.request import InnerProducts
from sgnstats.capture.trees import with_float64
from sgnstats.tensors.devices import as_float64

N_AXES = 3
_CANCELLATION = 1e-3  # of a direction's squared length, below which float32 leaves it undefined


@dataclass(frozen=True, kw_only=True)
class Moments:
    """Of some products gᵢ · gⱼ: within each layer, and last over all layers."""

    count: int
    mean: Tensor
    squared_deviations: Tensor

    @staticmethod
    def of(by_layer: Tensor) -> "Moments":
        """``by_layer`` is (layer, pair). Fourth powers of a gradient need float64's range."""
        by_layer = as_float64(by_layer)
        products = torch.cat([by_layer, by_layer.sum(0, keepdim=True)])
        mean = products.mean(1)
        deviations = products.sub_(mean[:, None]).square_().sum(1)
        return Moments(count=products.shape[1], mean=mean, squared_deviations=deviations)


def pooled_variance(parts: list[Moments]) -> Tensor:
    """(Σ within the parts + Σ between them) / (n - 1), as in an analysis of variance."""
    means = torch.stack([part.mean for part in parts])
    counts = means.new_tensor([part.count for part in parts])
    between = counts @ (means - counts @ means / counts.sum()).square()
    within = torch.stack([part.squared_deviations for part in parts]).sum(0)
    return (within + between) / (counts.sum() - 1)


def largest(squares: Tensor, number: int) -> Tensor:
    """The places of the largest squared norms that are finite and not zero, the earlier first."""
    usable = squares.nan_to_num(0, 0, 0)
    places = usable.argsort(descending=True, stable=True)[:number]
    return places[usable[places] > 0]


def direction_weights(gram: Tensor) -> Tensor:
    """The leading right singular vectors of some gradients, as (axis, weight of each gradient).

    With the gradients as the rows of A = USVᵀ, ``gram`` is AAᵀ = US²Uᵀ and Vᵀ = S⁻¹UᵀA. Each
    direction points to the side of the gradient that reaches furthest along it.
    """
    if not len(gram):
        return gram
    return with_float64(_leading_weights, gram.device, gram)


def _leading_weights(gram: Tensor) -> Tensor:
    gram = gram.double()
    eigenvalues, vectors = torch.linalg.eigh(gram)
    eigenvalues = eigenvalues.flip(0)[:N_AXES]
    vectors = vectors.T.flip(0)[:N_AXES]
    is_defined = eigenvalues > _CANCELLATION * (vectors.square() @ gram.diagonal())
    is_defined &= eigenvalues > torch.finfo(torch.float32).eps ** 2 * eigenvalues[0]
    signs = vectors.gather(1, vectors.abs().argmax(1, keepdim=True)).sign()
    return (signs * vectors / eigenvalues.sqrt()[:, None])[is_defined]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """In float64, with the examples in the seeded order."""

    squares: Tensor  # |gᵢ|² as (example, layer)
    moments: list[Moments]
    projections: Tensor  # (held-out example, axis)
    covariance: dict[str, Tensor]  # with the reference "full"

    def variables(self) -> dict[str, Tensor]:
        variables = {
            "example_norm": _infinite_for_nan(self.squares.sum(1)).clamp(min=0).sqrt(),
            "example_layer_norm": _infinite_for_nan(self.squares).clamp(min=0).sqrt(),
            **self.covariance,
        }
        if sum(part.count for part in self.moments) > 1:
            variances = _infinite_for_nan(pooled_variance(self.moments))
            variables["product_variance"] = variances[-1]
            variables["layer_product_variance"] = variances[:-1]
        if self.projections.numel():
            variables["example_projection"] = _infinite_for_nan(self.projections)
        return variables


def _infinite_for_nan(values: Tensor) -> Tensor:
    """An overflow is a value too large to represent. Dropping it would censor the tail."""
    return values.masked_fill(~values.isfinite(), torch.inf)


def from_gram(
    products: InnerProducts,
    positions: Tensor,
    sample: ExampleSample,
    *,
    has_reference: bool = False,
    shares: Tensor | None = None,
) -> Summary:
    """``positions`` are the sample's places among the examples of the Gram path.

    With K centred on m, gᵢ · gⱼ = K[i, j] + sᵢ + sⱼ where sᵢ = (|gᵢ|² - K[i, i]) / 2. Each gradient
    of the sample is multiplied by its entry of ``shares``.
    """
    centred = products.centred
    shift = (products.squares.sum(1) - centred.diagonal())[positions] / 2
    factors = torch.ones_like(shift) if shares is None else shares
    squares = products.squares[positions] * factors[:, None].square()
    spanning = largest(squares[: sample.n_pilot].sum(1), sample.n_largest)
    with_spanning = centred[:, positions[spanning]][positions] + shift[:, None] + shift[spanning]
    with_spanning *= factors[:, None] * factors[spanning]
    pairs = products.pairs
    if shares is not None:
        by_rank = replace(sample, order=np.arange(len(positions)))
        earlier, later = (torch.as_tensor(r, device=shares.device) for r in by_rank.pairs())
        pairs = pairs * shares[earlier] * shares[later]
    covariance = {}
    if has_reference:
        covariance = gram_kernels.variance_facts(
            centred.diagonal()[positions], products.mean_square
        )
    return Summary(
        squares=squares,
        moments=[Moments.of(pairs)],
        projections=with_spanning[sample.n_pilot :] @ direction_weights(with_spanning[spanning]).T,
        covariance=covariance,
    )
