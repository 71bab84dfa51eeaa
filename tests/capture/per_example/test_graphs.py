"""PyG models, unedited, against the float64 loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import nn
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.transforms import ToSparseTensor
from torch_geometric.utils import to_dense_adj

import sgnstats as sgn
from tests.capture import zoo
from tests.device import DEVICE, IS_STAND_IN
from tests.oracle import check

CE = nn.CrossEntropyLoss()


def graph(n=40, width=5):
    """Directed, with loops, repeated edges and four isolated nodes."""
    edges = torch.randint(4, n, (2, 2 * n))
    edges = torch.cat([edges, edges[:, :3], torch.tensor([[5, 6], [5, 6]])], dim=1)
    mask = torch.rand(n) < 0.6
    mask[0] = True
    return Data(x=torch.randn(n, width), edge_index=edges, y=zoo.labels(n), train_mask=mask)


def on_edges(model, g):
    return model(g.x, g.edge_index)


class Two(nn.Module):
    def __init__(self, layer, between=F.relu):
        super().__init__()
        self.first, self.second, self.between = layer(5, 6), layer(6, 3), between

    def forward(self, x, edge_index):
        return self.second(self.between(self.first(x, edge_index)), edge_index)


class Tutorial(Two):
    def forward(self, data):
        return F.log_softmax(super().forward(data.x, data.edge_index), dim=1)


BY_RECEPTIVE_FIELDS = {
    "gcn": lambda: gnn.GCN(5, 6, 2, 3),
    "gcn, 3 layers": lambda: gnn.GCN(5, 6, 3, 3, act="gelu", jk="cat"),
    "gcn, cached": lambda: gnn.GCN(5, 6, 2, 3, cached=True),
    "gcn, batch norm": lambda: zoo.settled(gnn.GCN(5, 6, 2, 3, norm="batch_norm", dropout=0.5)),
    "gin": lambda: gnn.GIN(5, 6, 2, 3),
    "gin, learnt eps": lambda: gnn.GIN(5, 6, 2, 3, train_eps=True),
    "sage": lambda: gnn.GraphSAGE(5, 6, 2, 3),
    "gat": lambda: gnn.GAT(5, 6, 2, 3, heads=2),
    "gatv2": lambda: gnn.GAT(5, 6, 2, 3, heads=3, v2=True),
    "graphconv": lambda: Two(gnn.GraphConv, nn.LayerNorm(6)),
    "transformer": lambda: Two(gnn.TransformerConv, F.elu),
    "cheb": lambda: Two(lambda a, b: gnn.ChebConv(a, b, 3)),
    "appnp": lambda: zoo.Net(lambda m, x, e: m.p(m.net(x), e), net=zoo.mlp(), p=gnn.APPNP(3, 0.1)),
}
BY_BACKWARD_PASSES = {
    "max": lambda: gnn.GraphSAGE(5, 6, 2, 3, aggr="max"),
    "batch norm over all nodes": lambda: gnn.GCN(5, 6, 2, 3, norm="batch_norm"),
    "centred over all nodes": lambda: Two(gnn.GCNConv, lambda h: (h - h.mean(0)).tanh()),
    "node embeddings": lambda: zoo.Net(
        lambda m, x, e: m.net(m.h, e), net=Two(gnn.GCNConv), h=nn.Parameter(torch.randn(40, 5))
    ),
}


@pytest.mark.parametrize("method", ["gram", "factored", "loop"])
@pytest.mark.parametrize("name", [*BY_RECEPTIVE_FIELDS, *BY_BACKWARD_PASSES])
def test_node_models(name, method):
    model = {**BY_RECEPTIVE_FIELDS, **BY_BACKWARD_PASSES}[name]()
    noise = check(model, CE, graph(), call=on_edges, method=method)
    if method != "loop" and name in BY_RECEPTIVE_FIELDS:
        assert noise.attrs["method_reason"].endswith("from receptive fields")


@pytest.mark.parametrize("name", ["gcn", "gin", "sage"])
def test_vectorised_nodes(name):
    check(BY_RECEPTIVE_FIELDS[name](), CE, graph(), call=on_edges, method="vectorised")


@pytest.mark.parametrize("family", [gnn.GCN, gnn.GIN, gnn.GraphSAGE])
def test_wide_sparse_features(family):
    """Large enough for the float32 products, the sparse kernel and the fused aggregation."""
    g = graph(900, 700)
    g.x = g.x * (torch.rand_like(g.x) < 0.01)
    check(family(700, 32, 2, 3), CE, g, call=on_edges, method="gram", n_draws=5)


def test_a_model_that_takes_the_data_object():
    check(Tutorial(gnn.GCNConv), nn.NLLLoss(), graph(), call=lambda m, g: m(g), method="gram")


def test_an_mlp_on_node_features():
    check(zoo.mlp(), CE, graph(), call=lambda m, g: m(g.x), method="gram")


def test_edge_weights_are_passed_by_name():
    g = graph()
    g.edge_weight = torch.rand(g.num_edges)
    check(
        gnn.GCN(5, 6, 2, 3),
        CE,
        g,
        call=lambda m, g: m(g.x, g.edge_index, g.edge_weight),
        method="gram",
    )


@pytest.mark.skipif(IS_STAND_IN, reason="the stand-in has no compressed rows")
@pytest.mark.filterwarnings("ignore:Sparse", "ignore:Converting sparse")
@pytest.mark.parametrize("layer", [gnn.GCNConv, gnn.SAGEConv])
@pytest.mark.parametrize("layout", [torch.sparse_csr, torch.sparse_coo])
def test_sparse_adjacency(layer, layout):
    g = ToSparseTensor(layout=layout)(graph().coalesce())
    check(Two(layer), CE, g, call=lambda m, g: m(g.x, g.adj_t), method="gram")


def test_dense_adjacency():
    g = graph()
    g.adj = to_dense_adj(g.edge_index, max_num_nodes=40)[0] / 2

    class Dense(Two):
        def forward(self, x, adj):
            return adj @ self.second((adj @ self.first(x)).tanh())

    noise = check(Dense(nn.Linear), CE, g, call=lambda m, g: m(g.x, g.adj), method="gram")
    assert noise.attrs["method_reason"].endswith("from receptive fields")


def test_forward_receives_node_ids():
    g, model = graph().to(DEVICE), gnn.GCN(5, 6, 2, 3).to(DEVICE)
    options = {"batch_size": 6, "rng": 0, "method": "gram"}
    own = sgn.capture_noise(
        model, CE, g, forward=lambda m, i: (on_edges(m, g)[i], g.y[i]), **options
    )
    np.testing.assert_allclose(own["norm"], sgn.capture_noise(model, CE, g, **options)["norm"])


def test_class_weights_on_nodes():
    loss_fn = nn.CrossEntropyLoss(torch.tensor([1.0, 2, 5])).to(DEVICE)
    check(gnn.GCN(5, 6, 2, 3), loss_fn, graph(), "draws", call=on_edges)


def test_batches_are_node_ids():
    g = graph()
    ids = g.train_mask.nonzero().flatten()
    noise = check(gnn.GCN(5, 6, 2, 3), CE, g, call=on_edges, batches=ids[:12].view(2, 6))
    np.testing.assert_array_equal(noise["batch"], ids[:12].view(2, 6))
    outside = int((~g.train_mask).nonzero()[0])
    with pytest.raises(ValueError, match=f"holds {outside}, which is not among"):
        sgn.capture_noise(gnn.GCN(5, 6, 2, 3), CE, g, batches=[[0, outside]])


def molecules(n=24):
    """Graphs of 1 to 7 nodes; those of one node have no edge."""
    return [
        Data(x=torch.randn(k, 5), edge_index=torch.randint(k, (2, 2 * k - 2)), y=zoo.labels(1))
        for k in [1, *torch.randint(1, 8, (n - 1,)).tolist()]
    ]


class Pooled(nn.Module):
    def __init__(self, body, pool=gnn.global_add_pool):
        super().__init__()
        self.body, self.pool, self.head = body, pool, nn.Linear(3, 3)

    def forward(self, x, edge_index, batch):
        return self.head(self.pool(self.body(x, edge_index), batch))


def on_batch(model, g):
    return model(g.x, g.edge_index, g.batch)


@pytest.mark.parametrize("method", ["gram", "factored", "loop"])
@pytest.mark.parametrize("name", ["gcn", "gin", "gin, learnt eps", "sage", "gat", "graphconv"])
def test_graph_models(name, method):
    noise = check(
        Pooled(BY_RECEPTIVE_FIELDS[name]()), CE, molecules(), call=on_batch, method=method
    )
    assert method == "loop" or noise.attrs["method_reason"].endswith("from one backward pass")


@pytest.mark.parametrize("pool", [gnn.global_mean_pool, gnn.global_max_pool])
def test_pooling(pool):
    check(Pooled(gnn.GCN(5, 6, 2, 3), pool), CE, molecules(), call=on_batch, method="gram")


def test_graphs_coupled_by_batch_norm():
    check(Pooled(gnn.GIN(5, 6, 2, 3, norm="batch_norm")), CE, molecules(), "draws", call=on_batch)


def test_a_mean_over_the_nodes_of_several_graphs_is_not_separable():
    graphs = molecules()
    for g in graphs:
        g.y = zoo.labels(g.num_nodes)
    check(gnn.GCN(5, 6, 2, 3), CE, graphs, "draws", call=on_edges)


def test_a_pyg_loader_gives_the_same_as_its_dataset():
    graphs, model = molecules(), Pooled(gnn.GIN(5, 6, 2, 3)).to(DEVICE)
    loaded = sgn.capture_noise(model, CE, DataLoader(graphs, 6, shuffle=True), rng=0)
    assert loaded.equals(sgn.capture_noise(model, CE, graphs, batch_size=6, rng=0))
