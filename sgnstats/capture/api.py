"""``capture_noise``: the gradient noise of a model at its current weights."""

from collections.abc import Sequence
from dataclasses import replace as replaced
from typing import Any

import torch
import xarray as xr
from numpy.typing import ArrayLike
from torch import nn

from sgnstats._checks import Rng, as_seed
from sgnstats.capture import engine, ranks
from sgnstats.capture.data.pools import Pool
from sgnstats.capture.data.streams import as_stream
from sgnstats.capture.options import checked_options
from sgnstats.capture.parameters import GroupBy, unwrap
from sgnstats.capture.pooling import read_pool
from sgnstats.capture.problem import Forward, LossFn, Subject


def capture_noise(
    model: nn.Module,
    loss_fn: LossFn | None,
    data: Any,
    *,
    batch_size: int | Sequence[int] | None = None,
    n_draws: int = 1000,
    rng: Rng = None,
    batches: ArrayLike | None = None,
    replace: bool | None = None,
    consume: bool = False,
    forward: Forward | None = None,
    method: str = "auto",
    reference: str = "auto",
    n_projections: int = 0,
    coordinates: int | ArrayLike | None = None,
    spectrum: bool | None = None,
    examples: int | None = None,
    parameters: str | Sequence[str] | None = None,
    group_by: GroupBy = "module",
    precondition: torch.optim.Optimizer | None = None,
    neighbours: Sequence[int] = (),
    separate: bool = False,
    accumulate: int = 1,
    loss_scale: float = 1.0,
    dtype: torch.dtype | None = None,
    memory_budget: float | None = None,
    distributed: bool = True,
) -> xr.Dataset:
    """Measure the gradient noise of a model at its current weights, in its current mode.

    The noise of a batch is its gradient minus the expected batch gradient. Each batch starts
    from the same state, and whatever the passes change in the model, the loss or the data is put
    back. The numbers are checked against your own forward and backward pass on real batches.

    Parameters
    ----------
    model
        Any module. ``torch.compile`` and DDP wrappers are looked through.
    loss_fn
        ``loss_fn(output, target)``, such as ``nn.CrossEntropyLoss()``. None if the output is the
        loss, or a mapping that holds it under ``"loss"``.
    data
        ``(X, y)``, a mapping of arrays, a Dataset, a DataLoader, a PyG ``Data`` or ``HeteroData``
        (batches of the nodes in ``train_mask``, or of the links in ``edge_label_index``) or a PyG
        dataset. A DataLoader's sampler is followed. Or a stream: an ``IterableDataset`` of
        examples, a DataLoader over one, a function that returns a batch, or another iterable of
        batches. It is read into memory, and its state is put back.
    batch_size
        One size, or several, which share the set-up and add a ``batch_size`` dimension. By
        default a DataLoader's own, otherwise 64.
    n_draws
        The number of batches, drawn independently of each other.
    rng
        Fixes the batches, projections, coordinates and dropout masks.
    batches
        Example indices (node ids for a ``Data``) as (draw, slot), in place of sampling.
    replace
        Whether a batch may repeat an example. By default not, unless a DataLoader's sampler does.
    consume
        Let the capture use up ``n_draws`` batches of a stream, which it then need not put back. A
        generator, or training's own iterator, is refused without this.
    forward
        ``forward(model, batch) -> (output, target)`` for a model with its own calling
        convention. With ``loss_fn=None`` it may return the loss alone. For a ``Data``, the batch
        is a tensor of node ids or link numbers.
    method
        ``"auto"``, ``"gram"``, ``"factored"``, ``"vectorised"`` or ``"loop"``. Naming a path that
        does not apply is an error. For draws that can be neither shared nor kept, ``"auto"`` takes
        one pass each and states the small error of that; a named path takes two.
    reference
        What is subtracted: the full-data gradient (``"full"``) or the mean of the drawn
        gradients (``"draws"``). ``"auto"`` takes ``"full"`` where it is shown to be exact
        and does not cost far more than the draws.
    n_projections
        Also return the noise along so many uniformly random unit vectors.
    coordinates
        Also return these entries of the flat noise vector, or so many chosen at random.
    spectrum
        True takes the Gram path and returns the covariance's eigenvalues. By default they come
        with the reference ``"full"`` on at most 512 examples.
    examples
        How many examples to measure on their own, for ``example_norm`` and its kin; 0 for none.
        By default all of up to 12,000 with the reference ``"full"``, and otherwise a random
        subset of up to 10,000 that costs little beside the draws.
    parameters
        Names or glob patterns of the parameters or modules to measure. By default all trainable.
    group_by
        What a layer is: ``"module"``, ``"parameter"``, a depth in the module tree, or a function
        from a parameter's name to a label.
    precondition
        An Adam, AdamW or RMSprop that has taken a step. Every gradient is then multiplied, entry by
        entry, by that optimizer's current scaling, and all results are of these gradients.
    neighbours
        For a ``Data``: at each hop, sample at most so many edges into a node, as in ``[10, 5]``.
    separate
        Run each batch twice, to split the variance into that of choosing the batch and that of
        dropout masks, augmentation or neighbour sampling.
    accumulate
        Run each batch as so many equal micro-batches, whose gradients are averaged (added, if
        the loss is a sum). This changes the result only where a batch's examples are coupled.
    loss_scale
        A ``GradScaler``'s ``get_scale()``. Gradients are unscaled; overflows are counted.
    dtype
        ``torch.float64`` measures with float64 copies of the weights. By default that happens only
        where float32 would lose the fourth digit.
    memory_budget
        Bytes that may be used beyond the model, the data and one ordinary backward pass. By
        default 4 GB, or on CUDA half of the card's free memory.
    distributed
        Under ``torch.distributed``, split the draws between the ranks, all of which must call
        this with the same data. False measures on the calling rank alone.

    Returns
    -------
    xarray.Dataset
        ``norm`` (draw) and ``layer_norm`` (draw, layer), ``example_norm`` (example) and
        ``example_layer_norm`` (example, layer), and what else was asked for. The attributes say
        which path ran and why, and which reference was used.

    Examples
    --------
    >>> X, y = torch.randn(200, 5), torch.randint(3, (200,))
    >>> noise = capture_noise(nn.Linear(5, 3), nn.CrossEntropyLoss(), (X, y), batch_size=16, rng=0)
    >>> noise["norm"].shape, noise.attrs["reference"]
    ((1000,), 'full')
    """
    options = checked_options(locals())
    model = unwrap(model)
    team = ranks.Team(distributed)
    if team.size > 1:
        ranks.meet()
    seed = team.gathered(as_seed(rng))[0]
    if stream := as_stream(data):
        data = read_pool(stream, model, options, team, seed, has_forward=forward is not None)
    if isinstance(data, Pool):
        options = replaced(options, budget=options.budget - data.n_bytes)
    subject = Subject(model=model, loss_fn=loss_fn, data=data, forward=forward)
    return engine.capture(subject, options, team, seed)
