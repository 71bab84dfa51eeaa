"""What the name of a column says about its content."""

import re

_GRADIENT_NORM = re.compile(
    r"\b(grad(ient)?s? ?((l?\d+( \d+)?|inf|global|total) )?norms?|gnorm"
    r"|^norms? (of )?(the )?grad(ient)?s?)\b"
)
_BEFORE_CLIPPING = re.compile(r"\b(pre|before|un) ?clip\w*")
# Words that make it a setting, a summary or another quantity.
_SOMETHING_ELSE = re.compile(
    r"\b(max\w*|min|clip\w*|thresh\w*|limit|target|param\w*|loss|penalty|ratio|std"
    r"|var|variance|mean|avg|average|median|ema|smooth\w*|running|sq|squared?|log|time|count"
    r"|scale|coef\w*|diff|delta|to)\b"
)
_OTHER_METRIC = re.compile(
    r"\b(loss|losses|nll|mse|mae|lr|learning rate|acc|accuracy|auc|f1|ppl|perplexity|reward|tokens"
    r"|throughput|mfu|memory|momentum|(weights?|params?|parameters?) norms?)\b"
)
_PARTS = frozenset({"weight", "weights", "bias"})
_WHOLE = frozenset({"total", "global"})
_PLAIN = _WHOLE | {"train", "training", "step", "raw", "l2", "optim", "optimizer"}

# These match the role of a name.
STEP = re.compile(
    r"((train|trainer|training|optimizer|global|total|num|current) )*"
    r"(steps?|it|iters?|iterations?|updates?)"
)
EPOCH = re.compile(r"((train|trainer|current) )?(epoch|ep)( num| idx| index)?")
BATCH = re.compile(r"(draw|(micro ?)?batch|micro ?step)( idx| index)?")
INDEX = re.compile(rf"|unnamed \d+|index|id|idx|row|{BATCH.pattern}")
CLOCK = re.compile(r"date|datetime|(.* )?(time|timestamp|runtime|walltime)s?")
COUNT_OF_STEPS = re.compile(r"(.* )?(step|epoch|iter|iteration)s?")
RUN = re.compile(
    r"(run|trial|experiment|exp|job)( ?(id|name|uuid))?|(random )?seed|id|name|fold|model"
    r"|optimizer|method|algorithm|config|layer"
)
VALUE = re.compile(r"(metric )?(value|val)")
METRIC = re.compile(r"(metric|tag)( name)?|key|name|variable|series")


def words(name: str) -> str:
    """Lower-case words with single spaces."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return " ".join(re.findall(r"[^\W_]+", name.lower()))


def split_run(name: str) -> tuple[str, str]:
    """The run and the metric of a W&B column, "RUN - METRIC". Other names have no run."""
    run, _, metric = name.rpartition(" - ")
    return run, metric


def role(name: str) -> str:
    """The words of a name without its run and without a unit in brackets."""
    metric = split_run(name)[1]
    said = words(re.sub(r"(?<=.)\(.*\)$", "", metric))
    if STEP.fullmatch(said) and re.search(r"\((ms|s|secs?|seconds)\)$", metric):
        return f"{said} duration"  # as in "elapsed time per iteration (ms)"
    return said


def is_other_quantity(name: str) -> bool:
    """Whether the name is that of a loss, a rate, a setting or the like."""
    said = _BEFORE_CLIPPING.sub("", words(split_run(name)[1]))
    pattern = _SOMETHING_ELSE if _GRADIENT_NORM.search(said) else _OTHER_METRIC
    return pattern.search(said) is not None


def is_metric(label: str) -> bool:
    """Whether a cell names what its row holds. A label such as lr=0.1 does not."""
    if gradient_norms([label]):
        return True
    return is_other_quantity(label) and not re.search(r"\d", label)


def gradient_norms(names: list[str]) -> list[int]:
    """The positions of the names that say most clearly that they are the whole gradient's norm."""
    extras = {}
    for position, name in enumerate(names):
        said = _BEFORE_CLIPPING.sub("", words(split_run(name)[1]))
        if _GRADIENT_NORM.search(said) and not _SOMETHING_ELSE.search(said):
            extras[position] = set(_GRADIENT_NORM.sub("", said).split())
    plain = [position for position, extra in extras.items() if extra <= _PLAIN]
    whole = [position for position, extra in extras.items() if extra & _WHOLE]
    has_parts = any(extra & _PARTS for extra in extras.values())
    return plain or whole or ([] if has_parts else list(extras))
