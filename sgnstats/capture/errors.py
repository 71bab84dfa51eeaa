"""Why a way of measuring cannot be used. Most messages complete the sentence "... because"."""

from typing import Any

OUT_OF_MEMORY = "the device ran out of memory"
BEYOND_BUDGET = "more examples than a batch holds would not fit in memory_budget"


class NotApplicable(Exception):
    """A path does not apply to this model; another may."""


class MissingInternal(NotApplicable):
    """This release of torch lacks a private name that the fast paths rely on."""


class NotSeparable(Exception):
    """The loss is not shown to be a mean or sum of independent per-example terms."""


class CheckFailed(NotSeparable):
    """Numbers differ from those of the user's own forward and backward pass."""


class StartAgain(Exception):
    """More is known than when the capture began, and what has been measured is void."""


class StateDrifted(StartAgain):
    """Some draws started from a state that earlier draws had changed."""


class LostDigits(StartAgain):
    """Float32 rounding may have changed the fourth digit."""

    first: Any = None  # the plain pass on the first batch, for float64 to be compared with


class KeepsToBatchSize(StartAgain):
    """More examples than a batch holds have not fitted in memory."""


class NeedsTwins(StartAgain):
    """Only a whole backward pass gives the gradient, and DistributedDataParallel would hear it."""


class Diverged(ValueError):
    """The weights or the gradient are not finite, so there is no noise to measure."""


class CannotRestore(ValueError):
    """The user's code was about to change something that a capture could not put back."""


def one_line(error: BaseException) -> str:
    """An error of torch's or of the user's, short enough to be part of a reason."""
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.3g} GB"
