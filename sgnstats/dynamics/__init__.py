"""What noise does to a trajectory: reinforced walks, opinion dynamics and interacting particles."""

from sgnstats.dynamics import noise
from sgnstats.dynamics.fields import fixed_points, mean_field
from sgnstats.dynamics.games import replicator, replicator_field
from sgnstats.dynamics.opinions import complete_graph, on_graph, two_communities
from sgnstats.dynamics.particles import interacting_diffusions, mckean_vlasov
from sgnstats.dynamics.rules import (
    community_field,
    consensus_threshold,
    k_majority,
    majority,
    voter,
)
from sgnstats.dynamics.times import fit_scaling, hitting_time
from sgnstats.dynamics.walks import reinforced_walk

__all__ = [
    "community_field",
    "complete_graph",
    "consensus_threshold",
    "fit_scaling",
    "fixed_points",
    "hitting_time",
    "interacting_diffusions",
    "k_majority",
    "majority",
    "mckean_vlasov",
    "mean_field",
    "noise",
    "on_graph",
    "reinforced_walk",
    "replicator",
    "replicator_field",
    "two_communities",
    "voter",
]
