"""Take one backward pass of training apart by example, while it runs.

A hook before each site's node sees δ, the gradient at the node's result, while the node still holds
its inputs. The layer's rule makes the examples' terms of these. They are reduced to their norms as
soon as the parameter has had its last use, so that little is held at any time.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.distributed.tensor import DTensor

from sgnstats.capture.errors import NotApplicable, one_line
from sgnstats.capture.monitor import precision, reductions, terms
from sgnstats.capture.monitor.batch import Batch
from sgnstats.capture.monitor.readings import survey
from sgnstats.capture.monitor.sites import Site, Survey
from sgnstats.capture.monitor.squares import ExampleSquares, flat, joined, square
from sgnstats.capture.parameters import Parameters
from sgnstats.capture.per_example import ghost
from sgnstats.capture.per_example.factors import Dense, Term
from sgnstats.capture.per_example.nodes import Node, is_penalty, kind
from sgnstats.capture.trace import internals

NOT_A_SUM = "a hook changes its gradient, which then is not the sum of the examples' terms"
# How far the sum of the terms may be from the gradient, as a share of their size.
_TOLERANCE = 1e-4
_COARSE_TOLERANCE = 3e-2  # in half precision, and where products may run in TF32
Gradients = Sequence[Tensor | None]


@dataclass(kw_only=True)
class Lessons:
    """What earlier steps have shown of the model."""

    checked: set[int] = field(default_factory=set)  # ids of parameters whose terms have added up
    reused: set[int] = field(default_factory=set)  # ids of those in several reentrant checkpoints
    is_compiled: bool = False
    was_blind: bool = False  # whether the last measured step saw no call of the model


class Again(Exception):
    """This step is lost, and the next can be measured."""


@dataclass(kw_only=True)
class _Account:
    """What a pass holds of one parameter until its gradient has arrived."""

    uses_left: int = 0
    terms: list[Term] = field(default_factory=list)
    shared: Tensor | None = None  # each example's share of a penalty's gradient
    rest: Tensor | None = None  # what arrived, less the terms
    error: Tensor | None = None  # the square of what was left of that
    is_reused: bool = False  # by another reentrant checkpoint


class Pass:
    """One outermost backward pass. Parameters go by their position among ``parameters``."""

    def __init__(
        self,
        parameters: Parameters,
        batches: list[Batch],
        lessons: Lessons,
        factors: Callable[[int], Tensor | None],
    ) -> None:
        self._parameters = parameters
        self._batches = batches
        self._lessons = lessons
        self._factors = factors
        self._device = parameters.tensors[0].device
        self._has_one_device = all(tensor.device == self._device for tensor in parameters.tensors)
        self._is_coarse = self._device.type != "cpu" or precision.may_round(
            self._device, convolves=True
        )
        self._hides_nodes = False
        self._example_squares = ExampleSquares()
        self._accounts: dict[int, _Account] = defaultdict(_Account)
        self._reductions: list[tuple[bool, Tensor]] = []
        self.arrived: set[int] = set()
        self.squares: dict[int, Tensor] = {}  # of each example's term
        self.batch_squares: dict[int, Tensor] = {}  # of their sum, where the examples may interact
        self.penalties: dict[int, Tensor] = {}  # their gradients, likewise
        self.refusals: dict[int, str] = {}
        self.mixing: set[str] = set()

    @property
    def batch(self) -> Batch:
        return self._batches[0]

    def weights(self) -> list[tuple[bool, float]]:
        """Of each reduction: whether it is a sum, and its δ."""
        if not self._reductions:
            return []
        are_sums, deltas = zip(*self._reductions, strict=True)
        return list(zip(are_sums, torch.stack(deltas).tolist(), strict=True))

    def watch(
        self, nodes: Sequence[Node], outputs: Collection[Node], leaves: Parameters, hooks: ExitStack
    ) -> Survey:
        """Hook into a graph: training's own, or one that a reentrant checkpoint has made.

        Only the first has ``outputs`` of the model. ``leaves`` are the parameters as it has them.
        """
        self._parameters = leaves
        found = survey(nodes, self._parameters, self._batches, outputs)
        self._batches = [found.batch]
        self.mixing |= found.mixing
        self._hides_nodes |= any(isinstance(node, BackwardCFunction) for node in nodes)

        def hook(node: Node, parameters: Any, function: Callable[[Gradients], None]) -> None:
            guarded = partial(self._guarded, list(parameters), function)
            hooks.callback(node.register_prehook(guarded).remove)

        for i, node in found.accumulators.items():
            hook(node, [i], partial(self._on_arrival, i))
        if outputs:
            is_divided = reductions.is_divided(nodes, found.batch.n)
            for node in found.reductions:
                hook(
                    node,
                    [],
                    partial(self._on_reduction, reductions.is_sum(node) and not is_divided),
                )
            if not found.reductions:  # the pass starts from a loss for each example
                hook(nodes[-1], [], partial(self._on_reduction, True))
        for site in found.sites if found.batch.n > 1 else ():
            used = [i for parameters in site.operands.values() for i in parameters]
            for i in used:
                self._accounts[i].uses_left += 1
            hook(site.node, used, partial(self._on_site, site))
        return found

    def _guarded(self, parameters: list[int], function: Any, gradients: Gradients) -> None:
        """Whatever fails here costs these parameters their measurement, and training nothing."""
        is_mixed = torch.is_autocast_enabled(self._device.type)
        try:
            with (
                torch.autocast(self._device.type, enabled=False) if is_mixed else nullcontext(),
                torch.no_grad() if torch.is_grad_enabled() else nullcontext(),
            ):
                function(gradients)
        except Exception as error:
            reason = str(error) if isinstance(error, NotApplicable) else one_line(error)
            for i in parameters:
                self.refusals.setdefault(i, reason)
                self._accounts[i].terms = []
                self._accounts[i].rest = None

    def _exact(self, *, convolves: bool = False) -> AbstractContextManager[None]:
        """The switches are global, and in a backward pass each device has a thread of its own."""
        is_needed = self._has_one_device and precision.may_round(self._device, convolves=convolves)
        return precision.exact(self._device) if is_needed else nullcontext()

    def _on_reduction(self, is_sum: bool, deltas: Gradients) -> None:
        if deltas[0] is not None:
            self._reductions.append((is_sum, deltas[0].abs().max()))

    def _on_site(self, site: Site, deltas: Gradients) -> None:
        used = [i for parameters in site.operands.values() for i in parameters]
        accounts = self._accounts
        for i in used:
            accounts[i].uses_left -= 1
        if all(delta is None for delta in deltas) or all(i in self.refusals for i in used):
            return
        if any(isinstance(delta, DTensor) for delta in deltas):
            raise NotApplicable("its activations are sharded between ranks")
        self._is_coarse |= any(d is not None and d.element_size() < 4 for d in deltas)
        if is_penalty(site.node):
            for i, gradient in terms.of_penalty(site, deltas, self._parameters):
                accounts[i].shared = _plus(flat(gradient) / self.batch.n, accounts[i].shared)
            return
        with self._exact(convolves=kind(site.node) == "Convolution"):
            self._take_terms(site, deltas, used)

    def _take_terms(self, site: Site, deltas: Gradients, used: list[int]) -> None:
        accounts = self._accounts
        is_only_use = all(self._has_had_last_use(i) and not accounts[i].terms for i in used)
        squares = defaultdict(list)
        for collector in terms.of_site(site, deltas, self.batch, self._parameters, is_only_use):
            for i, own in collector.terms.items():
                if is_only_use:
                    squares[i].append(self._reduced(i, own))
                else:
                    accounts[i].terms += own
        for i, parts in squares.items():
            self._keep(i, joined(parts))
        for i in used:
            if accounts[i].terms and self._has_had_last_use(i):
                self._reduce_what_is_left(i)

    def _has_had_last_use(self, i: int) -> bool:
        return not (self._accounts[i].uses_left or self._must_wait(i))

    def _must_wait(self, i: int) -> bool:
        return id(self._parameters.tensors[i]) in self._lessons.reused

    def _is_checked(self, i: int) -> bool:
        tensor = self._parameters.tensors[i]
        is_new = id(tensor) not in self._lessons.checked
        return self.batch.n > 1 and (is_new or bool(internals.gradient_hooks(tensor)))

    def _reduced(self, i: int, own: Sequence[Term]) -> Tensor:
        account = self._accounts[i]
        gradients = ghost.as_gradients(own)
        squares = self._example_squares(gradients, account.shared, self._factors(i))
        if self._is_checked(i):
            total = ghost.total(gradients)
            if account.shared is not None:
                total += account.shared * len(squares)
            account.rest = total.neg_() if account.rest is None else account.rest.sub_(total)
        return squares

    def _keep(self, i: int, squares: Tensor) -> None:
        account = self._accounts[i]
        account.is_reused |= i in self.squares
        self.squares[i] = squares
        if account.shared is not None and self.mixing:
            self.penalties[i] = account.shared * len(squares)
        account.shared = None

    def _on_arrival(self, i: int, gradients: Gradients) -> None:
        gradient = gradients[0]
        if gradient is None:
            return
        self.arrived.add(i)
        if i in self.refusals:
            return
        if gradient.is_complex():
            raise NotApplicable("it is complex")
        account = self._accounts[i]
        if self._must_wait(i):
            account.rest = _plus(flat(gradient).clone(), account.rest)
            return
        if self.batch.n == 1:
            self._keep(i, square(gradient, self._factors(i))[None])
        elif i not in self.squares:
            self._reduce_what_is_left(i)
        if self.mixing or self._hides_nodes:
            self.batch_squares[i] = square(gradient, self._factors(i))
        if account.rest is not None:
            account.error = square(account.rest.add_(flat(gradient)), self._factors(i))
            account.rest = None

    def _reduce_what_is_left(self, i: int) -> None:
        """The terms that have been gathered, or a penalty alone."""
        account = self._accounts[i]
        own = account.terms
        account.terms = []
        if not own and account.shared is not None:
            own = [Dense(account.shared.expand(self.batch.n, -1))]
            account.shared = None
        if not own:
            raise NotApplicable("its gradient does not come from the rows of the batch")
        with self._exact():
            self._keep(i, self._reduced(i, own))

    def _finish_reused(self, i: int, _: Gradients) -> None:
        account = self._accounts[i]
        assert account.rest is not None
        self.batch_squares[i] = square(account.rest, self._factors(i))
        if self.batch.n == 1:
            self.squares[i] = self.batch_squares[i][None]
            return
        self._reduce_what_is_left(i)
        if self._is_checked(i):
            account.error = square(account.rest, self._factors(i))

    def finish(self) -> None:
        """Raises Again if a parameter has turned out to be used by several checkpoints."""
        tensors = self._parameters.tensors
        reused = [id(tensors[i]) for i, account in self._accounts.items() if account.is_reused]
        if reused:
            self._lessons.reused.update(reused)
            raise Again
        for i in [i for i in self.arrived if self._must_wait(i) and i not in self.refusals]:
            self._guarded([i], partial(self._finish_reused, i), [])
        self._example_squares = ExampleSquares()  # lets go of the last input
        self.squares = {i: self.squares[i] for i in self.arrived if i not in self.refusals}
        by_parameter = {i: self._accounts[i].error for i in self.squares}
        self._accounts.clear()
        self._check({i: error for i, error in by_parameter.items() if error is not None})

    def _check(self, checked: dict[int, Tensor]) -> None:
        """Whether the terms have added up to the gradient, given the squares of the differences."""
        tensors = self._parameters.tensors
        if not checked:
            return
        sizes = torch.stack([self.squares[i].clamp(min=0).sqrt().sum() for i in checked])
        errors = torch.stack(list(checked.values())).sqrt()
        # A gradient that is zero by symmetry holds only the others' rounding.
        allowed = (_COARSE_TOLERANCE if self._is_coarse else _TOLERANCE) * (
            sizes + sizes.max() / 100
        )
        for i, is_off in zip(checked, (errors > allowed).tolist(), strict=True):
            if is_off:
                self.refusals[i] = NOT_A_SUM
                self._lessons.checked.discard(id(tensors[i]))
            else:
                self._lessons.checked.add(id(tensors[i]))


def _plus(own: Tensor, other: Tensor | None) -> Tensor:
    return own if other is None else own.add_(other)
