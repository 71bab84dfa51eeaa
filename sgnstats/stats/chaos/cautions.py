"""Notes on what a reader of a chaos test could otherwise misread."""

import numpy as np

BARELY = 0.5  # of the start's own spread
_FAR = 4.0  # standard errors
_UNLIKE = 10.0  # the variance of the replicas' mean features, over what chance gives


def on_start(
    after: np.ndarray, before: np.ndarray, moved: float, increments: bool, rounding: float
) -> list[str]:
    if not moved:
        return ["The weights equal their start."]
    notes = []
    if moved < BARELY and not increments:
        notes.append(
            f"The weights moved by under {BARELY} of their start's spread, so the start dilutes "
            "whatever training added. Test the increments too."
        )
    if increments and moved < 4 * rounding:
        notes.append(
            "The increments are near the rounding error of the weights' format, which hides part "
            "of their dependence. Save the weights with more digits."
        )
    # An independent draw from the start's law lies √2 spreads away from it.
    distances = np.sqrt(np.square(after - before).mean((1, 2)))
    is_like_a_draw = np.isclose(distances, 2**0.5 * before.std(), rtol=0.03)
    if (is_like_a_draw & np.isclose(after.std((1, 2)), before.std(), rtol=0.05)).any():
        notes.append(
            "The weights are as far from their start as a fresh initialisation would be. Check "
            "that each has its own start."
        )
    return notes


def on_dependence(psi: np.ndarray, scores: np.ndarray, effect: float) -> list[str]:
    """From the features (feature, replica, row, column), and the moments' normal scores."""
    notes = []
    if scores[0, 2] < -_FAR or (scores.min() < -_FAR and scores.max() < _FAR):
        notes.append(
            "The rows or columns are more alike in their sums, or closer to orthogonal, than "
            "independent entries would be. The test counts that, but it lowers the effect."
        )
    if psi.shape[1] > 1:
        between = psi.mean((2, 3), dtype=np.float64).var(1, ddof=1).max()
        if between > max(_UNLIKE / psi[0, 0].size, effect / 2):
            notes.append(
                "The replicas differ in level or spread, which makes much of the effect. They "
                "should be independent runs with the same settings, at the same step."
            )
    if scores.max() > _FAR:
        is_constant = [np.ptp(psi[0], axis=axis) == 0 for axis in (1, 2)]
        if any(0 < side.mean() < 0.5 for side in is_constant):
            notes.append(
                "Some rows or columns are constant, as those of padding and of dead or pruned "
                "units are. That counts as dependence."
            )
    return notes
