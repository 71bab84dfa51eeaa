"""Show from a recorded forward pass that the loss is a sum of per-example terms.

The examples are followed through every operator (see ``dependence``). They may meet only in a
sum or mean, and that result may only be scaled, added to, or divided by another such sum (see
``denominators``). Anything else, an unknown operator included, counts as coupling. The argument
rests on which entries are read and not on their values, so it holds for batches other than the one
recorded. It sees the forward pass alone, and only at one batch size, so what it finds is a
proposal: ``check`` has the last word.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import NotSeparable
from sgnstats.capture.trace.denominators import CLASS_WEIGHTS, DIVIDES, OVER_NODES, Denominator
from sgnstats.capture.trace.dependence import (
    CRITERIA,
    ROW_CRITERIA,
    criterion_terms,
    merged,
    rule_for,
)
from sgnstats.capture.trace.tape import MEAN, NONE, Call, Escape, describe, storage

N_BITS = 7  # odd, so that no power-of-two grouping of a longer batch keeps to one bit
_NOTHING = np.zeros((), np.uint8)
READS_VALUE = "the model or loss reads values of the batch into Python"
READS_SHAPE = "the model or loss makes a tensor whose shape depends on the values of the batch"
_LINEAR = frozenset("add sub rsub neg sum mean to_copy clone stack cat".split())
# A count may be scaled, or guarded against 0 / 0. The check shows if a guard ever acts.
_KEEPS_COUNT = frozenset("to_copy clone mul add clamp clamp_min".split())
_KEEPS_NUMBERING = frozenset({"max", "amax", "add", "to_copy"})  # as in batch.max() + 1


def bit(example: np.ndarray) -> np.ndarray:
    return np.asarray(1 << (example % N_BITS), dtype=np.uint8)


def _is_mixed(bits: np.ndarray) -> bool:
    return bool((np.bitwise_count(bits) > 1).any())


def _is_multiple(number: float, n: int) -> bool:
    return number > n / 2 and abs(number / n - round(number / n)) < 1e-9


class Separability:
    """Observes a tape, and repeats each operator on one byte per tensor entry.

    The bytes mirror each storage, so views and in-place writes need no rules.
    """

    def __init__(
        self, n: int, owners: list[tuple[Tensor, np.ndarray]], structure: dict[str, Tensor]
    ) -> None:
        self.n = n
        self.ragged = bool(structure)
        self.memory: dict[int, np.ndarray] = {}
        # Each of these holds the storages of the tensors that are...
        self.wiring = set(map(storage, structure.values()))  # made from graph structure alone
        self.numbering = (
            {storage(structure["batch"])} if "batch" in structure else set()
        )  # graphs' numbers
        self.summed: dict[int, frozenset[str]] = {}  # reduced over the batch, by "mean" or "sum"
        self.coupled: dict[int, str] = {}  # mixed in another way, with the reason
        self.counts: dict[int, Denominator] = {}  # sums that a loss may be divided by
        self.denominator: Denominator | None = None  # of the loss, if it may be a ratio
        self.unevenness = ""  # why it is one, where that does not depend on the data
        for tensor, owner in owners:
            if tensor.layout == torch.strided:
                self._view(tensor)[...] = bit(owner)
            else:
                self.coupled[storage(tensor)] = "the batch is a sparse tensor"

    def of(self, value: Tensor) -> np.ndarray:
        if storage(value) not in self.memory:
            return np.ndarray(value.shape, np.uint8, _NOTHING, 0, [0] * value.ndim)
        return self._view(value)

    def chosen_by_data(self, index: Tensor) -> bool:
        return storage(index) in self.memory and storage(index) not in self.wiring

    def has_example_rows(self, value: Any) -> bool:
        """Whether row i of ``value`` depends on example i and on no other."""
        if not isinstance(value, Tensor) or value.shape[:1] != (self.n,):
            return False
        return storage(value) not in self.coupled and self._in_example_rows(self.of(value))

    def require(self, loss: Tensor) -> None:
        """Raise NotSeparable unless ``loss`` is a sum of per-example terms."""
        if storage(loss) in self.coupled:
            raise NotSeparable(self.coupled[storage(loss)])
        everyone = np.bitwise_or.reduce(bit(np.arange(self.n)))
        if storage(loss) not in self.summed or self.of(loss) != everyone:
            raise NotSeparable("the loss is not a sum over the examples of the batch")
        if len(self.summed[storage(loss)]) > 1:
            raise NotSeparable("the loss adds a sum over the batch to a mean over it")

    def require_unread(self, escapes: list[Escape]) -> None:
        """Python may learn nothing of a batch but its size: any other value could steer it.

        PyG's own code also reads the structure of a batch of graphs, to size its tensors.
        """
        for escape in escapes:
            key = storage(escape.tensor)
            counts_graphs = key in self.numbering and escape.tensor.numel() == 1
            if not (counts_graphs or escape.is_shortcut or (escape.by_pyg and key in self.wiring)):
                raise NotSeparable(READS_SHAPE if escape.as_shape else READS_VALUE)

    def _in_example_rows(self, bits: np.ndarray) -> bool:
        rows = merged(bits, range(1, bits.ndim)).ravel()
        return np.array_equal(rows, bit(np.arange(self.n)))

    def _view(self, tensor: Tensor) -> np.ndarray:
        key = storage(tensor)
        if key not in self.memory:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            self.memory[key] = np.zeros(size, np.uint8)
        offset = int(tensor.storage_offset()) if tensor.numel() else 0
        return np.ndarray(tensor.shape, np.uint8, self.memory[key], offset, tensor.stride())

    def observe(self, call: Call) -> np.ndarray | None:
        """Follow one call. Returns the bytes of its first result, unless that couples examples."""
        read = [
            key for key in map(storage, call.inputs) if key in self.memory or key in self.coupled
        ]
        is_wiring = all(key in self.wiring for key in read)
        results = [storage(tensor) for tensor in call.outputs]
        (self.wiring.update if is_wiring else self.wiring.difference_update)(results)
        is_numbering = describe(call.op).name in _KEEPS_NUMBERING and self.numbering.issuperset(
            read
        )
        (self.numbering.update if is_numbering else self.numbering.difference_update)(results)
        try:
            bits = self._propagate(call, read)
            for tensor, its_bits in zip(call.outputs, bits, strict=True):
                if tensor.numel():  # a kernel may leave empty a result that it has no use for
                    self._view(tensor)[...] = its_bits
            return bits[0]
        except NotSeparable as error:
            reason = str(error)
        except (LookupError, ValueError, RuntimeError):  # no rule, or none for this form of call
            reason = f"it is not known whether {call.op} keeps the examples apart"
        self.coupled.update(dict.fromkeys(results, reason))
        return None

    def _propagate(self, call: Call, read: list[int]) -> list[np.ndarray]:
        name = describe(call.op).name
        for key in read:
            if key in self.coupled:
                raise NotSeparable(self.coupled[key])
        if any(t.layout != torch.strided or t.is_nested for t in call.outputs):
            raise NotSeparable("the batch becomes a sparse or nested tensor")
        if name in CRITERIA | ROW_CRITERIA:
            return self._criterion(call, name)
        ruled = rule_for(call)(call, self)
        bits = ruled if isinstance(ruled, list) else [ruled] * len(call.outputs)
        if name in _KEEPS_COUNT and len(read) == 1 and read[0] in self.counts:
            self.counts[storage(call.outputs[0])] = self.counts[read[0]]
        if self._is_ratio(call, name, read):
            self.summed[storage(call.outputs[0])] = frozenset({"mean"})
            self.denominator = self.counts[read[1]]
            self.unevenness = DIVIDES
        elif name.startswith("clamp") and storage(call.outputs[0]) in self.counts:
            self.summed[storage(call.outputs[0])] = self.summed[read[0]]
        elif any(key in self.summed for key in read):
            if not (all(key in self.summed for key in read) and self._is_linear(call, name, read)):
                raise NotSeparable(f"a sum over the batch goes on into {name}")
            self.summed[storage(call.outputs[0])] = self._reductions(call, name, read)
        elif any(map(_is_mixed, bits)):
            if name not in ("sum", "mean"):
                what = "BatchNorm in training mode" if "batch_norm" in name else name
                raise NotSeparable(f"{what} couples the examples of a batch")
            self._sum(call, self.of(call.inputs[0]), name)
        return bits

    def _is_ratio(self, call: Call, name: str, read: list[int]) -> bool:
        """Whether a sum is divided by a sum, or a mean by a mean, that needs no gradient."""
        if name != "div" or call.within == "cross_entropy" or call.arguments.get("rounding_mode"):
            return False
        is_by_count = len(read) == 2 and read[1] in self.counts
        return is_by_count and self.summed.get(read[0]) == self.summed[read[1]]

    def _is_linear(self, call: Call, name: str, read: list[int]) -> bool:
        if name == "div":
            if call.within == "cross_entropy" and not call.inputs[-1].is_floating_point():
                return True  # label smoothing counts the targets, of which none is ignored
            return read == [storage(call.inputs[0])] and not call.arguments.get("rounding_mode")
        return name in _LINEAR or (name == "mul" and len(read) == 1)

    def _reductions(self, call: Call, name: str, read: list[int]) -> frozenset[str]:
        """Dividing a sum by a multiple of the batch's size makes it a mean, and the reverse."""
        reductions = frozenset().union(*(self.summed[key] for key in read))
        if name not in ("div", "mul") or len(reductions) > 1:
            return reductions
        if call.within == "cross_entropy" and name == "div":  # by the number of its targets
            return frozenset({"mean"})
        factor = call.arguments["other"]
        if isinstance(factor, int | float) and factor > 0:
            divisor = factor if name == "div" else 1 / factor
            if reductions == {"sum"} and _is_multiple(divisor, self.n):
                return frozenset({"mean"})
            if reductions == {"mean"} and _is_multiple(1 / divisor, self.n):
                return frozenset({"sum"})
        return reductions

    def _criterion(self, call: Call, name: str) -> list[np.ndarray]:
        terms = criterion_terms(call, self)
        if _is_mixed(terms):
            raise NotSeparable(f"{name} compares different examples; check the target's shape")
        reduction = call.arguments["reduction"]
        if reduction == MEAN and name.startswith("nll"):
            self.denominator = Denominator(call=call, bits=terms.copy(), counts_terms=False)
            if call.arguments["weight"] is not None:
                self.unevenness = CLASS_WEIGHTS
        if reduction != NONE:
            self._sum(call, terms, "mean" if reduction == MEAN else "sum")
            terms = merged(terms).reshape(())
        # A second result serves the backward pass, as the total weight of nll_loss does.
        return [terms] + [merged(terms).reshape(())] * (len(call.outputs) - 1)

    def _sum(self, call: Call, terms: np.ndarray, reduction: str) -> None:
        is_count = not call.inputs[0].requires_grad and not call.outputs[0].ndim
        if is_count:
            count = Denominator(call=call, bits=terms.copy(), counts_terms=False)
            self.counts[storage(call.outputs[0])] = count
        elif self.ragged and not self._in_example_rows(terms):
            self.unevenness = self.unevenness or OVER_NODES
            if reduction == "mean" and not describe(call.op).name.startswith("nll"):
                self.denominator = Denominator(call=call, bits=terms.copy(), counts_terms=True)
        self.summed[storage(call.outputs[0])] = frozenset({reduction})
