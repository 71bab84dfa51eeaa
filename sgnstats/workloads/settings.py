"""What one training run is told. This module does not import torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from sgnstats._checks import choice

EMBEDDINGS = ("structure2vec", "structure2vec-bp")
GRAPH_MODELS = ("gcn", "gin", "gcn-lee", "gin-lee", *EMBEDDINGS)
# The models that make their own data, and its default.
_OWN_DATA = {
    "graphon": "mantel",
    "vin": "gridworld",
    "grid-cnn": "gridworld",
    "dad": "vertex-cover",
    "s2v-dqn": "vertex-cover",
}
MODELS = (*GRAPH_MODELS, "mlp", "lenet", *_OWN_DATA)

Positive = Annotated[int, Field(gt=0, strict=True)]
Count = Annotated[int, Field(ge=0, strict=True)]


class Settings(BaseModel):
    """A value of None stands for the default of the model and the data."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str = "gcn"
    data: str = "digits"
    task: Literal["auto", "classification", "regression"] = "auto"
    n_train: Positive | None = None  # train on a random subset of this size
    n_relabelled: Count = 0  # give so many training examples a random class
    width: Positive | None = None
    depth: Positive | None = None
    bias: bool = True
    parametrisation: Literal["standard", "mean-field"] = "standard"
    dropout: float = Field(0.0, ge=0, lt=1)
    features: Literal["global", "trees", "greedy", "random", "one-hot", "ports", "none"] | None = (
        None
    )
    loss: Literal["unsupervised", "supervised"] | None = None
    n_heads: Positive | None = None
    optimizer: Literal["sgd", "momentum", "adam"] | None = None
    learning_rate: float | None = Field(None, gt=0)
    schedule: Literal["constant", "cosine"] | None = None  # of the rate
    weight_decay: float | None = Field(None, ge=0)
    batch_size: Positive | None = None
    n_steps: Count | None = None
    measure_at: Annotated[tuple[Count, ...], Field(min_length=1)] | None = None
    n_draws: Annotated[int, Field(ge=20, strict=True)] = 1000
    replace: bool = False
    n_projections: Count = 0
    coordinates: Count = 0
    keep_weights: bool = False  # at the start and at the measured steps
    method: Literal["auto", "gram", "factored", "vectorised", "loop"] = "auto"
    memory_budget: float = Field(4e9, gt=0)
    seed: Annotated[int, Field(ge=0, lt=2**63, strict=True)] = 0
    device: str = "auto"

    @field_validator("model")
    @classmethod
    def _known_model(cls, name: str) -> str:
        return choice("model", {"relu": "mlp"}.get(name.lower(), name.lower()), MODELS)

    def require_unset(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} does not apply to the model {self.model}.")

    def scheduled(self) -> "Settings":
        """With the steps at which to measure: by default the beginning, the middle and the end."""
        n_steps = self.n_steps or 0
        if max(self.measure_at or [0]) > n_steps:
            raise ValueError(
                f"measure_at goes up to {max(self.measure_at or ())}, past n_steps = {n_steps}."
            )
        return self.filled(measure_at=tuple(sorted({0, n_steps // 2, n_steps})))

    def filled(self, **defaults: Any) -> "Settings":
        """These settings, with ``defaults`` in place of None."""
        return self.model_copy(
            update={k: v for k, v in defaults.items() if getattr(self, k) is None}
        )


def parse_settings(values: Mapping[str, Any]) -> Settings:
    """Check the values, and name the first fault in one line."""
    for key in values:
        choice("setting", key, Settings.model_fields)
    model = str(values.get("model")).lower()
    own = "mutag" if model in EMBEDDINGS else _OWN_DATA.get(model)
    try:
        return Settings(**{**({"data": own} if own else {}), **values})
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["type"] == "value_error":
            raise fault["ctx"]["error"] from None
        raise ValueError(f"{fault['loc'][0]} = {fault['input']!r}: {fault['msg']}.") from None
