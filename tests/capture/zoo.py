"""Small awkward models, each with its data."""

import torch
import torch.nn.functional as F
from torch import nn
from torch_geometric.data import Data

N = 30


class Net(nn.Module):
    """``Net(lambda m, x: ..., a=nn.Linear(...))``"""

    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


def labels(n=N):
    return torch.randint(3, (n,))


def table(n=N):
    return torch.randn(n, 5), labels(n)


def images():
    return torch.randn(N, 2, 8, 8), labels()


def sequences():
    return torch.randn(N, 4, 6), labels()


def tokens():
    return torch.randint(11, (N, 4)), labels()


def nodes():
    edges = torch.randint(N, (2, 4 * N))
    return Data(torch.randn(N, 5), edges, y=labels(), train_mask=torch.arange(N) < 20)


def mlp(*middle, width=8):
    return nn.Sequential(nn.Linear(5, width), *(middle or [nn.ReLU()]), nn.Linear(width, 3))


def pair(run):
    return Net(run, a=nn.Linear(5, 5), b=nn.Linear(5, 3))


def residual(m, x):
    out = m.a(x)
    out += x
    return m.b(out.relu_())


def written_by_slices(m, x):
    out = x.new_zeros(len(x), 5)
    out[:, :2] = m.a(x)[:, 3:]
    out[:, 2:] = x[:, :3]
    return m.b(out)


def tied():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 3))
    model[2].weight = model[0].weight
    return model


def frozen():
    model = Net(lambda m, x: m.net(x), net=mlp(), unused=nn.Linear(2, 2))
    model.net[0].weight.requires_grad_(False)
    return model


def settled(model):
    """In evaluation mode, with running statistics and scales away from their defaults."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.running_mean.normal_()
            module.running_var.uniform_(0.5, 2)
            module.weight.data.uniform_(0.5, 2)
    return model.eval()


def convnet(*middle, **options):
    first = nn.Conv2d(2, 4, 3, **options)
    return nn.Sequential(first, *middle, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(16, 3))


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=batch_first)
    if batch_first:
        return Net(lambda m, x: m.head(m.layer(x).mean(1)), layer=layer, head=nn.Linear(6, 3))
    return Net(
        lambda m, x: m.head(m.layer(x.transpose(0, 1))[0]), layer=layer, head=nn.Linear(6, 3)
    )


def language_model():
    def run(m, x):
        return m.head(m.norm(m.embed(x) + m.place(torch.arange(4, device=x.device))).tanh().sum(1))

    embed = nn.Embedding(11, 6, padding_idx=2)
    return Net(
        run, embed=embed, place=nn.Embedding(4, 6), norm=nn.LayerNorm(6), head=nn.Linear(6, 3)
    )


def recurrent(cell):
    return Net(
        lambda m, x: m.b(m.a(x)[0][:, -1]), a=cell(6, 5, batch_first=True), b=nn.Linear(5, 3)
    )


def stepped(cell):
    def run(m, x):
        state = None
        for step in x.unbind(1):
            state = m.a(step, state)
        return m.b(state[0] if cell is nn.LSTMCell else state)

    return Net(run, a=cell(6, 5), b=nn.Linear(5, 3))


def scaled(norm):
    norm.weight.data.uniform_(0.5, 2)
    return norm


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (x * weight) ** 3

    @staticmethod
    def backward(ctx, delta):
        x, weight = ctx.saved_tensors
        slope = 3 * delta * (x * weight) ** 2
        return slope * weight, (slope * x).sum(0)


# name: (model, data). One backward pass serves all examples of these.
WITH_SITES = {
    "mlp": (mlp, table),
    "wide": (lambda: mlp(nn.ReLU(), nn.Linear(40, 40), nn.GELU(), width=40), table),
    "in-place": (lambda: mlp(nn.ReLU(inplace=True)), table),
    "residual +=": (lambda: pair(residual), table),
    "written by slices": (lambda: pair(written_by_slices), table),
    "tied": (tied, table),
    "called twice": (lambda: pair(lambda m, x: m.b(m.a(m.a(x).tanh()))), table),
    "frozen and unused": (frozen, table),
    "x @ W": (lambda: Net(lambda m, x: x @ m.w, w=nn.Parameter(torch.randn(5, 3))), table),
    "scaled": (
        lambda: Net(lambda m, x: m.a(x) / m.t.exp(), a=mlp(), t=nn.Parameter(torch.ones(()))),
        table,
    ),
    "weight norm": (lambda: mlp(nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))), table),
    "layer norm": (lambda: mlp(nn.LayerNorm(8), nn.Tanh()), table),
    "rms norm": (lambda: mlp(scaled(nn.RMSNorm(8, 1e-6)), nn.Tanh()), table),
    "rms norm, sequence": (
        lambda: nn.Sequential(
            nn.Linear(6, 4), scaled(nn.RMSNorm(4, 1e-6)), nn.Flatten(), nn.Linear(16, 3)
        ),
        sequences,
    ),
    "batch norm, eval": (lambda: settled(mlp(nn.BatchNorm1d(8), nn.Dropout())), table),
    "conv": (lambda: convnet(nn.ReLU(inplace=True), nn.MaxPool2d(2)), images),
    "conv, odd": (
        lambda: convnet(nn.Tanh(), stride=(2, 1), padding=(1, 2), dilation=2, groups=2),
        images,
    ),
    "conv, large image": (
        lambda: convnet(nn.Tanh(), stride=(2, 1), padding=(1, 2), dilation=2, groups=2),
        lambda: (torch.randn(N, 2, 90, 50), labels()),
    ),
    "conv, reflected": (
        lambda: convnet(nn.GroupNorm(2, 4), padding=1, padding_mode="reflect"),
        images,
    ),
    "conv, batch norm": (lambda: settled(convnet(nn.BatchNorm2d(4), nn.SiLU())), images),
    "conv1d": (
        lambda: nn.Sequential(nn.Conv1d(4, 3, 3), nn.Flatten(), nn.Linear(12, 3)),
        sequences,
    ),
    "sequence": (
        lambda: nn.Sequential(nn.Linear(6, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 3)),
        sequences,
    ),
    "embedding": (language_model, tokens),
    "attention": (lambda: encoder(True), sequences),
    "attention, time first": (lambda: encoder(False), sequences),
}
# Separable as well, but a parameter is used where there may be no rule.
WITHOUT_SITES = {
    "prelu": (lambda: mlp(nn.PReLU()), table),
    "gru": (lambda: recurrent(nn.GRU), sequences),
    "lstm": (lambda: recurrent(nn.LSTM), sequences),
    "lstm, eval": (lambda: recurrent(nn.LSTM).eval(), sequences),
    "rnn": (lambda: recurrent(nn.RNN), sequences),
    "lstm cell": (lambda: stepped(nn.LSTMCell), sequences),
    "gru cell": (lambda: stepped(nn.GRUCell), sequences),
    "custom function": (
        lambda: Net(
            lambda m, x: m.b(Cube.apply(x, m.w)), w=nn.Parameter(torch.rand(5)), b=nn.Linear(5, 3)
        ),
        table,
    ),
    "transposed conv": (lambda: convnet(nn.ConvTranspose2d(4, 4, 2)), images),
    "sparse embedding": (
        lambda: nn.Sequential(nn.Embedding(11, 2, sparse=True), nn.Flatten(), nn.Linear(8, 3)),
        tokens,
    ),
}
# The examples of a batch affect each other.
COUPLED = {
    "batch norm": lambda: mlp(nn.BatchNorm1d(8), nn.ReLU()),
    "batch norm without buffers": lambda: mlp(nn.BatchNorm1d(8, track_running_stats=False)).eval(),
    "centred input": lambda: pair(lambda m, x: m.b(m.a(x - x.mean(0)))),
    "detached maximum": lambda: pair(lambda m, x: m.b(m.a(x) / m.a(x).max().detach())),
    "read with item": lambda: pair(lambda m, x: m.b(m.a(x / x.abs().max().item()))),
    "read with tolist": lambda: pair(lambda m, x: m.b(m.a(x * max(x[:, 0].tolist())))),
    "softmax over the batch": lambda: pair(lambda m, x: m.b(F.softmax(m.a(x), dim=0))),
    "rolled": lambda: pair(lambda m, x: m.b(m.a(x) + x.roll(1, 0))),
    "first row": lambda: pair(lambda m, x: m.b(m.a(x) * x[0])),
    "attention across the batch": lambda: pair(lambda m, x: m.b((m.a(x) @ x.T).softmax(1) @ x)),
    "reshaped across examples": lambda: pair(lambda m, x: m.b(m.a(x).T.reshape(-1, 5))),
    "sorted": lambda: pair(lambda m, x: m.b(m.a(x)[x[:, 0].argsort()])),
    "only rarely": lambda: pair(lambda m, x: m.b(torch.where(x.sum() > 9, 0 * x, m.a(x)))),
}
