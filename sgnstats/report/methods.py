"""A methods paragraph, from what was stored with the noise."""

import json
from collections.abc import Iterator
from typing import Any

_REFERENCES = {"full": "the full-data gradient", "draws": "the mean of the drawn gradients"}
_OPTIMIZERS = {
    "sgd": "SGD",
    "momentum": "SGD with momentum 0.9",
    "adam": "Adam",
    None: "projected SGD",
}
_FITS = (
    "Families were fitted by maximum likelihood (the stable law by regression on the "
    "characteristic function) and tested with the Anderson-Darling statistic, by a parametric "
    "bootstrap that refits each of 999 resamples."
)
_TAIL = (
    "The tail index is Hill's, on the largest min(n/8, 3.2 √n) of n values, or fewer where spikes "
    "stand above a bulk, and after any offset. Its interval allows for the estimator's bias. A "
    "tail is called heavy if that interval lies below 2, the tail is not cut off, and no lognormal "
    "or Weibull law explains it."
)
_TAIL_OF_FIRST_RELEASE = (
    "The tail index is Hill's, above a threshold chosen by the double bootstrap, and the verdict "
    "rests on a fixed share of the largest values. Both were stored by sgnstats 0.1.0, which took "
    "them from the draws and did not remove trends, so they may be wrong: run or analyse again."
)


def statistics(*, is_current: bool) -> str:
    return f"{_FITS} {_TAIL if is_current else _TAIL_OF_FIRST_RELEASE}"


def methods(record: dict[str, Any]) -> str:
    return " ".join(_sentences(record, record["provenance"]))


def _sentences(record: dict[str, Any], known: dict[str, Any]) -> Iterator[str]:
    if "config" in known:
        s = json.loads(known["config"])
        shape = ", ".join(f"{key} {s[key]}" for key in ("width", "depth", "dropout") if s.get(key))
        shape += ", mean-field" * (s.get("parametrisation") == "mean-field")
        decay = f", weight decay {s['weight_decay']:g}" if s.get("weight_decay") else ""
        decay += ", on a cosine schedule" * (s.get("schedule") == "cosine")
        yield (
            f"The model {s['model']}{shape and f' ({shape})'} was trained on {known['data']} for "
            f"{s['n_steps']:,} steps of "
            f"{_OPTIMIZERS[s['optimizer']]} (rate {s['learning_rate']:g}{decay}, seed {s['seed']})."
        )
    n = record["n"] + record["n_nonfinite"]
    if known.keys() >= {
        "reference",
        "sampling",
        "method",
        "batch_size",
        "mode",
        "dtype",
        "device",
        "seed",
    }:
        steps = "; ".join(stage["label"] for stage in record["stages"][:8]) + "; and later" * (
            len(record["stages"]) > 8
        )
        among = (
            f" from {known['n_examples']:,} examples"
            if isinstance(known.get("n_examples"), int)
            else ""
        )
        how = "given by the user" if known["sampling"] == "given" else f"drawn {known['sampling']}"
        yield (
            f"At fixed weights{steps and f' ({steps})'}, in {known['mode']} mode, {n:,} batches "
            f"of size {known['batch_size']} were {how}{among}."
        )
        yield (
            f"The noise of a batch is its gradient minus "
            f"{_REFERENCES.get(known['reference'], 'a reference that differs by step')}; "
            f"its Euclidean norm was computed on the {known['method']} path ({known['dtype']}, "
            f"{known['device']}, seed {known['seed']})."
        )
    else:
        yield f"The sample holds {n:,} values."
    if record.get("tail_sample") == "examples":
        yield (
            "The tail was judged on the norms of single examples' gradients and along their leading "
            "directions; the fits are those of the batches."
        )
    if trend := record.get("trend"):
        yield f"Each value was divided by the robust level of up to {trend['window']} around it."
    yield statistics(is_current="tail_sample" in record)
    versions = {
        "sgnstats_version": record["sgnstats_version"],
        **{k: v for k, v in known.items() if k.endswith("_version")},
    }
    yield (
        f"Software: "
        f"{', '.join(key.removesuffix('_version') + ' ' + str(value) for key, value in versions.items())}."
    )
