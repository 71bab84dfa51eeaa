"""Jobs of the kinds that people train, each with the plain training step that it is timed against."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import torch_geometric.nn as gnn
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch_geometric.data import Data
from torch_geometric.transforms import RandomLinkSplit
from torchvision.models import resnet18

import sgnstats as sgn

CE = nn.CrossEntropyLoss()


@dataclass
class Job:
    model: nn.Module
    loss_fn: Any
    data: Any
    batch_size: int
    loss: Callable[[Tensor], Tensor]  # of a batch, by its examples' ids, as a user computes it
    options: dict[str, Any] = field(default_factory=dict)


def resnet(training: bool) -> Job:
    x, y = (part[:256] for part in sgn.load_data("cifar10-subset").train)
    model = resnet18(num_classes=10).train(training)
    return Job(model, CE, (x, y), 16, lambda batch: CE(model(x[batch]), y[batch]))


def _padded(rows: list[Tensor]) -> dict[str, Tensor]:
    tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True)
    return {
        "input_ids": tokens,
        "attention_mask": (tokens > 0).long(),
        "labels": tokens.masked_fill(tokens == 0, -100),
    }


def _on_text(model: nn.Module, n: int, longest: int, batch_size: int) -> Job:
    """Zipf's law for the tokens, and lengths from a quarter of the longest on."""
    chances = 1 / torch.arange(1.0, model.config.vocab_size)
    tokens = 1 + torch.multinomial(chances, n * longest, replacement=True).view(n, longest)
    lengths = torch.randint(longest // 4, longest + 1, (n,))
    rows = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    loader = DataLoader(rows, batch_size, shuffle=True, collate_fn=_padded)
    return Job(
        model,
        None,
        loader,
        batch_size,
        lambda batch: model(**_padded([rows[i] for i in batch])).loss,
    )


def llama(n: int, batch_size: int = 8) -> Job:
    """5.3 million parameters."""
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=256,
        intermediate_size=688,
        num_hidden_layers=4,
        num_attention_heads=4,
    )
    return _on_text(LlamaForCausalLM(config), n, 64, batch_size)


def lora() -> Job:
    """The architecture of distilgpt2. Its trained weights would not change the time."""
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    adapters = LoraConfig(r=8, fan_in_fan_out=True, init_lora_weights=False, task_type="CAUSAL_LM")
    return _on_text(
        get_peft_model(GPT2LMHeadModel(GPT2Config(n_layer=6)), adapters).eval(), 64, 32, 4
    )


class InputDropout(nn.Module):
    """Kipf and Welling drop input features too."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.net(F.dropout(x, 0.5, self.training), edge_index)


def cora(family: type, drops_input: bool) -> Job:
    graph = sgn.load_data("cora").train
    model = family(1433, 16, 2, 7, dropout=0.5)
    model = InputDropout(model) if drops_input else model
    return Job(
        model,
        CE,
        graph,
        16,
        lambda batch: CE(model(graph.x, graph.edge_index)[batch], graph.y[batch]),
    )


def links(n_features: int, width: int) -> Job:
    whole = sgn.load_data("cora").train
    x = whole.x if n_features == 1433 else whole.x @ torch.randn(1433, n_features)
    graph = RandomLinkSplit(0, 0, is_undirected=True)(Data(x, whole.edge_index))[0]
    model = gnn.GCN(n_features, width, 2, width // 2)
    loss_fn = nn.BCEWithLogitsLoss()

    def loss(batch: Tensor) -> Tensor:
        z = model(graph.x, graph.edge_index)
        ends = graph.edge_label_index[:, batch]
        return loss_fn((z[ends[0]] * z[ends[1]]).sum(-1), graph.edge_label[batch])

    return Job(model, loss_fn, graph, 64, loss)


@cache
def large_graph() -> Data:
    """As large as ogbn-arxiv, with degrees that vary as a lognormal law."""
    rng = np.random.default_rng(0)
    n = 170_000
    chances = rng.lognormal(0, 0.8, n)
    ends = torch.from_numpy(rng.choice(n, (2, 600_000), p=chances / chances.sum()))
    return Data(
        torch.randn(n, 128),
        torch.cat([ends, ends.flip(0)], 1),
        y=torch.randint(40, (n,)),
        train_mask=torch.rand(n) < 0.5,
    )


class NumpySampler:
    """What a careful user would write: compressed rows, and no loop over the nodes."""

    def __init__(self, graph: Data) -> None:
        sources, targets = graph.edge_index.numpy()
        self.sources = sources[np.argsort(targets, kind="stable")]
        self.degree = np.bincount(targets, minlength=graph.num_nodes)
        self.first = self.degree.cumsum() - self.degree
        self.rng = np.random.default_rng(0)

    def __call__(self, seeds: np.ndarray, fanouts: list[int]) -> tuple[Tensor, Tensor, Tensor]:
        seen = frontier = seeds
        ends = []
        for fanout in fanouts:
            degree = self.degree[frontier]
            owner = np.repeat(np.arange(len(frontier)), degree)
            rank = np.arange(len(owner)) - (degree.cumsum() - degree)[owner]
            edges = self.first[frontier][owner] + rank
            if fanout > 0:
                edges = edges[np.argsort(owner + self.rng.random(len(owner)))][rank < fanout]
                owner = owner[rank < fanout]
            ends.append([self.sources[edges], frontier[owner]])
            frontier = np.setdiff1d(self.sources[edges], seen)
            seen = np.concatenate([seen, frontier])
        nodes, places = np.unique(np.concatenate(ends, axis=1), return_inverse=True)
        nodes_with_seeds = np.union1d(nodes, seeds)
        places = np.searchsorted(nodes_with_seeds, nodes)[places].reshape(2, -1)
        rows = np.searchsorted(nodes_with_seeds, seeds)
        return tuple(map(torch.from_numpy, (nodes_with_seeds, places, rows)))


def large(fanouts: list[int], dropout: float) -> Job:
    graph = copy.copy(large_graph())
    model = gnn.GraphSAGE(128, 128, 2, 40, dropout=dropout)
    sample = NumpySampler(graph)

    def loss(batch: Tensor) -> Tensor:
        nodes, edge_index, rows = sample(batch.numpy(), fanouts or [-1, -1])
        return CE(model(graph.x[nodes], edge_index)[rows], graph.y[batch])

    return Job(model, CE, graph, 256, loss, {"neighbours": fanouts})


JOBS: dict[str, Callable[[], Job]] = {
    "ResNet-18, evaluation mode, 256 images": partial(resnet, False),
    "Llama, 500 padded sequences": partial(llama, 500),
    "Llama, 500 padded sequences, larger batches": partial(llama, 500, 16),
    "LoRA on distilgpt2, 64 sequences": lora,
    "Cora, GCN with dropout": partial(cora, gnn.GCN, False),
    "Cora, GIN with dropout": partial(cora, gnn.GIN, False),
    "Cora, GCN with dropout on the input too": partial(cora, gnn.GCN, True),
    "Cora, GIN with dropout on the input too": partial(cora, gnn.GIN, True),
    "Cora, link prediction, 32 features, width 32": partial(links, 32, 32),
    "Cora, link prediction, 1,433 features, width 32": partial(links, 1433, 32),
    "Cora, link prediction, 1,433 features, width 128": partial(links, 1433, 128),
    "170,000 nodes, GraphSAGE, neighbours=[10, 5]": partial(large, [10, 5], 0.0),
    "170,000 nodes, GraphSAGE with dropout": partial(large, [], 0.5),
    "ResNet-18, training mode": partial(resnet, True),
    "Llama, 20,000 padded sequences": partial(llama, 20_000),
}
