"""On one graph: dropout on receptive fields, links, heterogeneous graphs and sampled neighbours."""

import copy
import random
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from scipy import stats
from torch import nn
from torch_geometric.data import Data, HeteroData
from torch_geometric.loader import NeighborLoader
from torch_geometric.utils import k_hop_subgraph

from sgnstats.capture.data.neighbours import Sampler
from sgnstats.capture.local import rows as local_rows
from tests.capture import zoo
from tests.capture.calls import CE, capture
from tests.device import DEVICE, IS_DEVICE
from tests.oracle import check

N = 1500
LOCAL = "its receptive field"
BCE = nn.BCEWithLogitsLoss()
on_host = pytest.mark.skipif(IS_DEVICE, reason="a GPU runs the whole graph")


def sparse_graph(width=12):
    edges = torch.randint(N, (2, 2 * N))
    mask = torch.arange(N) % 20 == 0
    return Data(
        torch.randn(N, width),
        torch.cat([edges, edges.flip(0)], 1),
        y=zoo.labels(N),
        train_mask=mask,
    )


class Wrapped(nn.Module):
    def __init__(self, run, *layers):
        super().__init__()
        self.run = run
        self.layers = nn.ModuleList(layers)

    def forward(self, x, edge_index):
        return self.run(x, edge_index, *self.layers)


def kipf(x, edges, first, second):
    hidden = first(F.dropout(x), edges).relu()
    return F.log_softmax(second(F.dropout(hidden, 0.3), edges), dim=1)


def by_adjacency(x, edges, first, second):
    adjacency = torch.sparse_coo_tensor(
        edges, torch.full(edges.shape[1:], 0.2), (N, N), check_invariants=True
    )
    return torch.spmm(adjacency, second(F.dropout(torch.spmm(adjacency, first(x)).tanh())))


def residual(x, edges, first, second, head):
    hidden = F.dropout(first(x, edges).relu(), inplace=False)
    return head(torch.cat([hidden + second(hidden, edges), x], dim=-1))


RANDOM_NETS = {
    "gcn": lambda: gnn.GCN(12, 16, 2, 3, dropout=0.5),
    "gcn, 3 layers": lambda: gnn.GCN(12, 8, 3, 3, dropout=0.2, act="gelu"),
    "gin": lambda: gnn.GIN(12, 16, 2, 3, dropout=0.5),
    "sage": lambda: gnn.GraphSAGE(12, 16, 2, 3, dropout=0.5),
    "gat": lambda: gnn.GAT(12, 16, 2, 3, heads=2, dropout=0.3),
    "in place": lambda: Wrapped(
        lambda x, e, a, b: b(F.dropout(a(x, e), inplace=True), e),
        gnn.GCNConv(12, 8),
        gnn.GCNConv(8, 3),
    ),
    "kipf": lambda: Wrapped(kipf, gnn.GCNConv(12, 16), gnn.GCNConv(16, 3)),
    "adjacency": lambda: Wrapped(by_adjacency, nn.Linear(12, 16), nn.Linear(16, 3)),
    "residual": lambda: Wrapped(
        residual, gnn.GCNConv(12, 8), gnn.GraphConv(8, 8), nn.Linear(20, 3)
    ),
}


@on_host
@pytest.mark.parametrize("name", RANDOM_NETS)
def test_dropout_on_receptive_fields_passes_the_check(name):
    """The check gives the user's own pass over the whole graph the same masks."""
    noise = capture(RANDOM_NETS[name](), sparse_graph(), n_draws=30, batch_size=4)
    assert LOCAL in noise.attrs["method_reason"]
    assert noise.attrs["example_method"] == "terms of a batch, ghost norms"


@on_host
def test_the_law_is_that_of_the_plain_loop():
    model, graph = RANDOM_NETS["kipf"](), sparse_graph()
    options = {"batches": np.tile(np.arange(0, 120, 20), (500, 1)), "batch_size": None}
    local = capture(model, graph, separate=True, **options)
    loop = capture(model, graph, method="loop", **options)
    assert LOCAL in local.attrs["method_reason"]
    for layer in range(2):
        assert (
            stats.ks_2samp(local["layer_norm"][:, layer], loop["layer_norm"][:, layer]).pvalue
            > 0.005
        )
    assert float(local["gradient_norm"]) == pytest.approx(float(loop["gradient_norm"]), rel=0.1)
    assert float(local["mask_variance"]) == pytest.approx(
        float((loop["norm"] ** 2).mean()), rel=0.1
    )


@on_host
def test_a_draw_does_not_depend_on_those_computed_with_it():
    model, graph = RANDOM_NETS["gcn"](), sparse_graph()
    many, few = (capture(model, graph, n_draws=40, memory_budget=b) for b in (4e9, 2e6))
    np.testing.assert_allclose(many["norm"], few["norm"], rtol=1e-5)


@on_host
def test_terms_are_own_gradients_where_dropout_keeps_everything():
    model, graph = gnn.GCN(12, 16, 2, 3, dropout=1e-12), sparse_graph()
    local = capture(model, graph, n_draws=30)
    exact = capture(model.eval(), graph, n_draws=30, reference="draws")
    assert LOCAL in local.attrs["method_reason"]
    for name in ("layer_norm", "example_layer_norm", "product_variance"):
        np.testing.assert_allclose(local[name], exact[name], rtol=1e-3)


@on_host
def test_a_wrong_row_rule_is_caught(monkeypatch):
    right = local_rows.Runs.of
    monkeypatch.setattr(
        local_rows,
        "Runs",
        type("Runs", (local_rows.Runs,), {"of": lambda s, r: right(s, r.roll(1))}),
    )
    noise = capture(RANDOM_NETS["sage"](), sparse_graph(), n_draws=30)
    assert "differs from a plain" in noise.attrs["method_reason"]


@on_host
@pytest.mark.parametrize(
    "change",
    [
        lambda h: h * (random.random() < 2),
        lambda h: h + 0.1 * torch.randn_like(h),
        lambda h: F.dropout(h) - F.dropout(h).mean(0),
        lambda h: F.dropout(h) / F.dropout(h).max().item(),
    ],
)
def test_other_randomness_and_other_operators_take_the_plain_loop(change):
    def run(x, edges, first, second):
        return second(F.dropout(change(first(x, edges))), edges)

    model, graph = Wrapped(run, gnn.GCNConv(12, 8), gnn.GCNConv(8, 3)), sparse_graph()
    auto, loop = (capture(model, graph, n_draws=20, examples=0, method=m) for m in ("auto", "loop"))
    np.testing.assert_allclose(auto["norm"], loop["norm"], rtol=1e-4)


def linked(width=12):
    graph = sparse_graph(width)
    graph.edge_label_index = torch.randint(N, (2, 900))
    graph.edge_label = torch.randint(2, (900,))
    return graph


class Coder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.encode = gnn.GCN(12, 16, 2, 8, dropout=dropout)
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(8, 1))

    def decode(self, z, links):
        return self.head(z[links[0]] * z[links[1]])


class TakesLinks(Coder):
    def forward(self, x, edge_index, edge_label_index):
        return self.head(self.net(x, edge_index)[edge_label_index].prod(0)).view(-1)

    def __init__(self):
        super().__init__()
        self.net = self._modules.pop("encode")


def by_hand(graph):
    """The same links as ids, with the graph in a closure."""

    def forward(model, batch):
        like = next(model.parameters())
        x, edges = graph.x.to(like), graph.edge_index.to(like.device)
        links = graph.edge_label_index.to(like.device)[:, batch[0]]
        if isinstance(model, TakesLinks):
            scores = model(x, edges, links)
        elif isinstance(model, Coder):
            scores = model.decode(model.encode(x, edges), links).squeeze(1)
        else:
            z = model(x, edges)
            scores = (z[links[0]] * z[links[1]]).sum(-1)
        return scores, graph.edge_label.to(like)[batch[0]]

    return (torch.arange(len(graph.edge_label)),), forward


@pytest.mark.parametrize("make", [lambda: gnn.GCN(12, 16, 2, 8), Coder, TakesLinks])
def test_links_are_ordinary_data(make):
    model, graph = make(), linked()
    ids, forward = by_hand(graph)
    exact = check(model, BCE, ids, forward=forward, n_draws=30, batch_size=16)
    noise = capture(model, graph, BCE, n_draws=30, batch_size=16)
    np.testing.assert_allclose(noise["norm"], exact["norm"], rtol=1e-4)
    np.testing.assert_allclose(noise["example_norm"], exact["example_norm"], rtol=1e-4)


def test_ids_into_one_graph_share_one_forward_pass():
    calls = []
    model = gnn.GCN(12, 16, 2, 8)
    model.register_forward_hook(lambda *_: calls.append(1))
    ids, forward = by_hand(linked())
    noise = capture(model, ids, BCE, forward=forward, batch_size=32)
    assert "receptive fields" in noise.attrs["method_reason"]
    assert len(calls) < 8


@on_host
def test_dropout_in_the_encoder_and_in_the_decoder():
    noise = capture(Coder(0.3), linked(), BCE, n_draws=30, batch_size=4)
    assert LOCAL in noise.attrs["method_reason"]


def test_long_sparse_features_stay_in_their_table():
    graph = linked(900)
    graph.x *= torch.rand_like(graph.x) < 0.01
    model = gnn.GCN(900, 32, 2, 8)
    options = {"n_draws": 20, "batch_size": 16, "coordinates": 9, "n_projections": 2}
    tabled, gram = (capture(model, graph, BCE, method=m, **options) for m in ("factored", "gram"))
    for name in tabled:
        scale = float(abs(gram[name]).max())
        np.testing.assert_allclose(tabled[name], gram[name], rtol=1e-3, atol=1e-4 * scale)


def shop():
    graph = HeteroData()
    graph["user"].x = torch.randn(60, 5)
    graph["item"].x = torch.randn(40, 7)
    edges = torch.stack([torch.randint(60, (150,)), torch.randint(40, (150,))])
    graph["user", "buys", "item"].edge_index = edges
    graph["item", "sold_to", "user"].edge_index = edges.flip(0)
    return graph


class Typed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = gnn.HeteroConv(
            {
                ("user", "buys", "item"): gnn.SAGEConv((5, 7), 3),
                ("item", "sold_to", "user"): gnn.SAGEConv((7, 5), 3),
            }
        )

    def forward(self, x_dict, edge_index_dict):
        return self.layer(x_dict, edge_index_dict)


@pytest.mark.parametrize("task", ["nodes", "links"])
def test_heterogeneous_graphs_are_ordinary_data(task):
    graph, model = shop(), Typed()
    links = graph["user", "buys", "item"].edge_index[:, :50]
    if task == "nodes":
        graph["item"].update({"y": zoo.labels(40), "train_mask": torch.ones(40, dtype=torch.bool)})
        labels = graph["item"].y
    else:
        labels = torch.rand(50)
        graph["user", "buys", "item"].update({"edge_label_index": links, "edge_label": labels})

    def forward(model, batch):
        like = next(model.parameters())
        own = copy.copy(graph).apply(lambda t: t.to(like if t.is_floating_point() else like.device))
        z = model(own.x_dict, own.edge_index_dict)
        if task == "nodes":
            return z["item"][batch[0]], batch[1]
        return (z["user"][links[0]] * z["item"][links[1]]).sum(-1)[batch[0]], batch[1]

    loss_fn = CE if task == "nodes" else BCE
    exact = check(model, loss_fn, (torch.arange(len(labels)), labels), forward=forward)
    noise = capture(model, graph, loss_fn, n_draws=12)
    np.testing.assert_allclose(noise["norm"], exact["norm"], rtol=1e-4)
    with pytest.raises(ValueError, match="exactly one type"):
        capture(model, shop())


def test_every_set_of_neighbours_is_equally_likely():
    star = Data(torch.arange(6.0)[:, None], torch.tensor([[1, 2, 3, 4, 5], [0] * 5]))
    sampler = Sampler(star, [2, 2])
    graphs = (sampler.around(torch.tensor([0]), True, True)[0] for _ in range(2000))
    counts = Counter(frozenset(g.x[g.edge_index[0], 0].tolist()) for g in graphs)
    assert {len(pair) for pair in counts} == {2}
    assert len(counts) == 10
    assert stats.chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize(
    "make",
    [
        lambda: gnn.GraphSAGE(12, 8, 2, 3),
        lambda: Wrapped(
            lambda x, e, net, table: net(x + table.weight, e),
            gnn.GIN(12, 8, 2, 3),
            nn.Embedding(N, 12),
        ),
    ],
)
def test_sampling_every_neighbour_gives_the_whole_graphs_noise(make):
    model, graph = make(), sparse_graph()
    sampled = capture(model, graph, n_draws=20, neighbours=[99, 99], examples=0)
    whole = capture(model, graph, n_draws=20, reference="draws", examples=0)
    np.testing.assert_allclose(sampled["norm"], whole["norm"], rtol=1e-4)


def test_a_sampled_draw_sees_only_the_nodes_that_it_reached():
    sizes = []
    model = gnn.GCN(12, 8, 2, 3)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    capture(model, sparse_graph(), n_draws=50, neighbours=[2, 2])
    assert np.median(sizes) <= 6 * (1 + 2 + 4)


@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")
def test_a_neighbor_loader_is_followed():
    model, graph = gnn.GraphSAGE(12, 8, 2, 3), sparse_graph()
    loader = NeighborLoader(graph, [3, 2], input_nodes=graph.train_mask, batch_size=8, shuffle=True)
    followed = capture(model, loader, batch_size=None, n_draws=20)
    named = capture(model, graph, batch_size=8, n_draws=20, neighbours=[3, 2])
    np.testing.assert_allclose(followed["norm"], named["norm"], rtol=1e-5)
    with pytest.raises(ValueError, match="cannot follow"):
        capture(model.to(DEVICE), NeighborLoader(graph, [3], replace=True))


@pytest.mark.filterwarnings("ignore:Using 'NeighborSampler' without")
@pytest.mark.parametrize("kind", ["statistics over the nodes", "zero output"])
def test_a_loaders_model_sees_the_loaders_subgraph(kind):
    graph = sparse_graph()
    if kind == "zero output":
        model = gnn.GCN(12, 8, 2, 3)
        nn.init.zeros_(model.convs[1].lin.weight)
    else:
        model = gnn.GraphSAGE(12, 8, 2, 3, norm="layer_norm")
    wide = copy.deepcopy(model).double()
    loader = NeighborLoader(graph, [-1, -1], input_nodes=graph.train_mask, batch_size=6)
    noise = capture(model, loader, n_draws=10, examples=0)
    gradients = []
    for batch in torch.as_tensor(noise["batch"].values).long():
        nodes, edges, rows, _ = k_hop_subgraph(batch, 2, graph.edge_index, True, N, directed=True)
        loss = CE(wide(graph.x[nodes].double(), edges)[rows], graph.y[batch])
        gradients.append(
            torch.cat([g.flatten() for g in torch.autograd.grad(loss, wide.parameters())])
        )
    exact = torch.stack(gradients)
    np.testing.assert_allclose(noise["norm"], (exact - exact.mean(0)).norm(dim=1), rtol=1e-4)


def test_an_autoencoder_gets_the_edge_weights_and_split_labels():
    graph, net = linked(), gnn.GCN(12, 16, 2, 8)
    autoencoder = gnn.GAE(net)
    graph.edge_weight = torch.rand(graph.num_edges)
    graph.edge_label = (torch.arange(900) < 400).float()
    plain = capture(net, graph, BCE, n_draws=20)
    for side, part in (("pos", slice(400)), ("neg", slice(400, None))):
        graph[f"{side}_edge_label"] = graph.edge_label[part]
        graph[f"{side}_edge_label_index"] = graph.edge_label_index[:, part]
    del graph.edge_label, graph.edge_label_index
    wrapped = capture(autoencoder, graph, nn.BCELoss(), n_draws=20)
    np.testing.assert_allclose(wrapped["norm"], plain["norm"], rtol=1e-3)


def test_the_loss_tells_links_from_nodes_or_the_user_is_asked():
    graph, model = linked(), gnn.GCN(12, 8, 2, 3)
    _, forward = by_hand(graph)
    assert capture(model, graph, CE, n_draws=5).attrs["n_examples"] == 75
    by_links = capture(model, graph, BCE, n_draws=5, forward=lambda m, i: forward(m, (i,)))
    assert by_links.attrs["n_examples"] == 900
    with pytest.raises(ValueError, match="not evident"):
        capture(model, graph, nn.MSELoss())
