"""SGD on large symmetric matrices and its limit (Harchaoui, Oh, Pal, Somani and Tripathi)."""

from sgnstats.graphon.chains import edge_dropping, metropolis
from sgnstats.graphon.cut import cut_distance, cut_norm, l2_distance
from sgnstats.graphon.descent import sgd
from sgnstats.graphon.kernels import discretise, sample_graph
from sgnstats.graphon.limit import gradient_flow, mckean_vlasov
from sgnstats.graphon.noise import capture_noise
from sgnstats.graphon.objectives import Objective, density, entropy, ergm, objective, potts
from sgnstats.stats.chaos.api import chaos_test

__all__ = [
    "Objective",
    "capture_noise",
    "chaos_test",
    "cut_distance",
    "cut_norm",
    "density",
    "discretise",
    "edge_dropping",
    "entropy",
    "ergm",
    "gradient_flow",
    "l2_distance",
    "mckean_vlasov",
    "metropolis",
    "objective",
    "potts",
    "sample_graph",
    "sgd",
]
