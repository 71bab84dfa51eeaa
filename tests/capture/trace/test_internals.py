"""One file names what is private to torch, and a capture outlives the loss of any such name."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sgnstats
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.tape import Tape, describe
from tests.capture import zoo
from tests.capture.calls import CE
from tests.oracle import check

PACKAGE = Path(sgnstats.__file__).parent
# The Trainer's, PyG's, wandb's and our own:
NOT_TORCHS = {
    "_has_tracker",
    "_replace",
    "_get_collator_with_removed_columns",
    "_slice_dict",
    "_teardown_hooks",
    "_sum_over_pairs",
}
# Every supported release has these, and torch's optimizers use them. Their public successors in
# torch.foreach are too new.
FOREACH = {"_foreach_copy_", "_foreach_norm"}


def private_names(path):
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") != "self":
            yield node.attr
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("torch"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def test_no_other_file_uses_private_names():
    paths = [*PACKAGE.glob("capture/**/*.py"), *PACKAGE.glob("tensors/*.py")]
    used = {
        (path.name, name)
        for path in paths
        if path.name != "internals.py"
        for name in private_names(path)
        if name.startswith("_") and not name.endswith("__") and name not in NOT_TORCHS | FOREACH
    }
    assert len(paths) > 40
    assert used == set()


@pytest.mark.parametrize(
    ("name", "falls_back"),
    [
        ("TorchDispatchMode", True),
        ("_schema", True),
        ("_cdata", True),
        ("_backward_hooks", True),
        ("_post_accumulate_grad_hooks", True),
        ("_input_metadata", False),
        ("_saved_mat1", False),
        ("_version", False),
        ("_C._autograd._unsafe_set_version_counter", False),
    ],
)
def test_a_missing_name(name, falls_back, monkeypatch):
    """Without the tape only the loop is left. Without a layer rule, other paths are."""
    attribute = internals._attribute
    monkeypatch.setattr(
        internals,
        "_attribute",
        lambda owner, wanted: attribute(owner, wanted + "_gone" * (wanted == name)),
    )
    describe.cache_clear()
    model = zoo.mlp(torch.nn.Tanh(), width=300)
    noise = check(model, CE, zoo.table(), "draws" if falls_back else "full", n_draws=500)
    assert (noise.attrs["method"] == "loop") == falls_back
    if name in ("_input_metadata", "_saved_mat1") or falls_back:
        assert f"no private name {name}" in noise.attrs["method_reason"]


def test_the_package_imports_without_the_dispatch_mode():
    script = """
import torch, torch.utils._python_dispatch as dispatch
del dispatch.TorchDispatchMode
import sgnstats
data = torch.randn(30, 2), torch.randn(30, 1)
noise = sgnstats.capture_noise(torch.nn.Linear(2, 1), torch.nn.MSELoss(), data, batch_size=4)
print(noise.attrs["method"], noise.attrs["method_reason"])
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, cwd=PACKAGE.parent)
    assert output.startswith("loop")
    assert "TorchDispatchMode" in output


def test_the_tape_changes_no_result():
    features, edges = torch.randn(2000, 600), torch.randint(2000, (4000,))
    with Tape([]).recording():
        messages = features.index_select(0, edges)
        seen = bytes(messages.untyped_storage()[:64])  # as a kernel outside torch would
    assert seen == features[edges[0], :16].numpy().tobytes()
