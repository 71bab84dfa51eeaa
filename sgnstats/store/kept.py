"""The weights that a run keeps, as variables of its noise dataset."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from sgnstats.stats.labelled import KEPT_PREFIX, KEPT_STEP


def kept_dataset(steps: Mapping[int, Mapping[str, np.ndarray]]) -> xr.Dataset:
    """From each step's matrices by name. ``sgnstats.stats.labelled.kept_weights`` reads it."""
    order = sorted(steps)
    variables = {
        KEPT_PREFIX + name: (
            (KEPT_STEP, f"row:{name}", f"column:{name}"),
            np.stack([steps[step][name] for step in order]),
        )
        for name in steps[order[0]]
    }
    return xr.Dataset(variables, {KEPT_STEP: order})
