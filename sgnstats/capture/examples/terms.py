"""Split the gradient of one batch into a term for each example.

Where a parameter meets the batch, its gradient is a sum over rows, and each row belongs to an
example. That holds however the examples interact. A parameter takes the first way that applies:

1. its layer's rule, from one backward pass for all examples (on one graph, the receptive fields);
2. the backward pass of that one operator, on each example's rows in turn;
3. a whole backward pass for each example, from its rows of the model's output.

A penalty on the weights is shared equally.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from sgnstats.capture.backward import dense_and_real
from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.examples.chunk import Chunk
from sgnstats.capture.examples.layouts import Experiment
from sgnstats.capture.examples.passes import BatchPass
from sgnstats.capture.per_example import ghost
from sgnstats.capture.per_example.collector import Collector
from sgnstats.capture.per_example.factors import Dense, Product, Term
from sgnstats.capture.per_example.layers import RULES, arithmetic, by_own_backward
from sgnstats.capture.per_example.nodes import is_penalty, kind, leaf_of, operand, shape_of
from sgnstats.capture.per_example.pairs import Layout, Rows
from sgnstats.capture.per_example.receptive import receptive_blocks
from sgnstats.capture.per_example.uses import Signature, Use, find_uses
from sgnstats.capture.problem import Problem
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.graph import survey
from sgnstats.tensors.rows import squared_norms

NOT_A_SUM = "the examples' terms do not add up to the gradient of their batch"
_CHUNK_ENTRIES = 1 << 23
_MOST_NAMED = 3  # parameters in the description of the method
# How far the sum of the terms may be from the batch's gradient, as a share of their size.
_TOLERANCE = 1e-4
_HALF_TOLERANCE = 3e-2


@dataclass(frozen=True, kw_only=True)
class Site:
    layout: Layout
    has_rule: bool


@dataclass(kw_only=True)
class Splitter:
    """How the batches of one model are split."""

    problem: Problem
    budget: int
    outputs: dict[int, Layout]
    sites: dict[Signature, Site] = field(default_factory=dict)
    from_outputs: set[int] = field(default_factory=set)  # the parameters that take the third way
    by_receptive_fields: bool = False
    entries_each: float = 0  # that the gradients of one example hold
    penalties: dict[Signature, list[Tensor]] = field(default_factory=dict)

    @property
    def is_one_by_one(self) -> bool:
        return bool(self.from_outputs) or not all(site.has_rule for site in self.sites.values())

    @property
    def how(self) -> str:
        parameters = self.problem.parameters
        slow = self.from_outputs.union(
            *(signature.parameters for signature, site in self.sites.items() if not site.has_rule)
        )
        if not slow:
            return "ghost norms"
        if len(self.from_outputs) == len(parameters.names):
            return "one by one"
        names = [parameters.names[i] for i in sorted(slow)]
        listed = ", ".join(names[:_MOST_NAMED])
        if len(names) > _MOST_NAMED:
            listed += f" and {len(names) - _MOST_NAMED} more"
        return f"ghost norms, and one by one for {listed}"

    def chunks(
        self, run: BatchPass, wanted: np.ndarray, scale: float, *, is_checked: bool
    ) -> Iterator[Chunk]:
        """Within the pass, ``scale`` times the terms of the examples in the slots ``wanted``.

        A check compares the sum of all terms with the gradient that ``.backward()`` gives.
        """
        if not run.loss.requires_grad:  # a constant that the loss returns for an empty batch
            yield Chunk(len(wanted), {})
            return
        total = _Total(self.problem, run, scale) if is_checked else None
        terms_of = self._prepared(run, scale)
        entries = min(self.budget / (8 * self.problem.dtype.itemsize), _CHUNK_ENTRIES)
        size = max(1, int(entries / max(self.entries_each, 1)))
        others = np.setdiff1d(np.arange(run.n), wanted) if is_checked else wanted[:0]
        for slots in (wanted, others):
            for start in range(0, len(slots), size):
                chunk = terms_of(slots[start : start + size])
                if total is not None:
                    total.add(chunk)
                if slots is wanted:
                    yield chunk
        if total is not None:
            total.require_nothing_left()

    def uses(self, run: BatchPass) -> list[Use]:
        """Where parameters meet this batch, given the sites that the experiment found."""
        outputs = {node for node, _ in run.output_edges} if self.needs_outputs else set()
        return find_uses(
            run.loss,
            self.problem.parameters,
            lambda node, uses: node in outputs or any(use.signature in self.sites for use in uses),
        )

    @property
    def needs_outputs(self) -> bool:
        return self.by_receptive_fields or bool(self.from_outputs)

    def _prepared(self, run: BatchPass, scale: float) -> Callable[[np.ndarray], Chunk]:
        """Run the one backward pass. The result gives the terms of the examples in some slots."""
        uses = self.uses(run)
        penalties = [use for use in uses if is_penalty(use.node)]
        at_sites = [use for use in uses if use.signature in self.sites]
        for use in uses:
            is_known = use.signature in self.sites or self.from_outputs.issuperset(use.parameters)
            if not (is_known or is_penalty(use.node) or self.by_receptive_fields):
                raise NotApplicable("the model runs differently on different batches")
        edges = [(use.node, 0) for use in (*at_sites, *penalties)]
        edges = list(dict.fromkeys(edges + (run.output_edges if self.needs_outputs else [])))
        delta_at = dict(zip(edges, run.deltas(edges, scale), strict=True))
        shared = [
            (i, gradient / run.n)
            for use in penalties
            for i, gradient in self._penalty(use, delta_at[use.node, 0])
        ]
        at_outputs = [delta_at[edge] for edge in run.output_edges] if self.needs_outputs else []

        def terms_of(slots: np.ndarray) -> Chunk:
            is_all = len(slots) == run.n
            chosen = None if is_all else torch.as_tensor(slots, device=self.problem.device)
            collector = Collector(self.problem.parameters)
            for use in at_sites:
                delta = delta_at[use.node, 0]
                if delta is not None:
                    site = self.sites[use.signature]
                    add_use(collector, use, site, delta, run.rows(site.layout, delta.shape, chosen))
            terms = collector.terms
            if self.by_receptive_fields:
                terms.update(self._by_receptive_fields(run, at_outputs, slots))
            if self.from_outputs:
                terms.update(self._from_outputs(run, at_outputs, slots, scale))
            for i, gradient in shared:
                terms[i].append(Dense(gradient.expand(len(slots), -1)))
            return Chunk.of_terms(len(slots), terms)

        return terms_of

    def _penalty(self, use: Use, delta: Tensor | None) -> list[tuple[int, Tensor]]:
        """The gradient of a term of the loss that must be the same in every batch."""
        if delta is None:
            return []
        parameters = self.problem.parameters
        edge = use.node.next_functions[use.operand]
        gradients = torch.autograd.grad(
            [GradientEdge(*edge)],
            [parameters.tensors[i] for i in use.parameters],
            [delta.new_ones(shape_of(*edge))],
            retain_graph=True,
        )
        flat = [
            dense_and_real(gradient).reshape(1, -1).to(self.problem.dtype) for gradient in gradients
        ]
        if not all(map(torch.allclose, flat, self.penalties.setdefault(use.signature, flat))):
            raise NotApplicable("a term of the loss cannot be split by example")
        weight = float(arithmetic(use.node, use.operand, delta, Rows(1)))
        return [(i, weight * gradient) for i, gradient in zip(use.parameters, flat, strict=True)]

    def _output_layouts(self, run: BatchPass) -> list[Layout]:
        if not run.outputs or len(self.outputs) != len(run.outputs):
            raise NotApplicable("the rows of the model's output cannot be told apart by example")
        return [self.outputs[k] for k in range(len(run.outputs))]

    def _by_receptive_fields(
        self, run: BatchPass, deltas: list[Tensor | None], slots: np.ndarray
    ) -> dict[int, list[Term]]:
        layouts = self._output_layouts(run)
        output = run.outputs[0]
        if len(layouts) > 1 or layouts[0].axis != 0 or len(output) != run.n or deltas[0] is None:
            raise NotApplicable("the output is not one row per node")
        index = torch.as_tensor(slots, device=output.device)
        blocks = receptive_blocks(
            self.problem.parameters, output[index], deltas[0][index], self.budget / 16
        )
        return {i: [block] for i, block in blocks.items()}

    def _from_outputs(
        self, run: BatchPass, deltas: list[Tensor | None], slots: np.ndarray, scale: float
    ) -> dict[int, list[Term]]:
        """The real backward pass, hooks and all, at the size that the term has in training."""
        problem = self.problem
        parts = [
            (output, delta / scale, run.rows(layout, delta.shape))
            for output, delta, layout in zip(
                run.outputs, deltas, self._output_layouts(run), strict=True
            )
            if delta is not None
        ]
        spans = {i: problem.parameters.spans[i] for i in self.from_outputs}
        tables = {i: problem.empty(len(slots), s.stop - s.start) for i, s in spans.items()}
        gradient = problem.empty(problem.parameters.size)
        for k, slot in enumerate(slots):
            losses = [(output * rows.only(slot, delta)).sum() for output, delta, rows in parts]
            problem.gradient_of(losses.copy, gradient, retain=True)
            for i, table in tables.items():
                torch.mul(gradient[spans[i]], scale, out=table[k])
        return {i: [Dense(table)] for i, table in tables.items()}


def add_use(collector: Collector, use: Use, site: Site, delta: Tensor, rows: Rows) -> None:
    """The first way, or the second."""
    if site.has_rule:
        block = RULES[kind(use.node)](use.node, use.operand, rows.pick(delta), rows)
        if isinstance(block, Product):  # the input may be a buffer that the next pass overwrites
            block.right = block.right.clone()
    else:
        own_delta = delta.to(internals.result_dtype(use.node))
        block = by_own_backward(use.node, [use.operand], [own_delta], [rows])[use.operand]
    collector.add(use.node.next_functions[use.operand], block, list(use.parameters))


class _Total:
    """What is left of a batch's gradient when its terms are taken away, and how large they are."""

    def __init__(self, problem: Problem, run: BatchPass, scale: float) -> None:
        self.problem = problem
        self.rest: list[Tensor] = []
        problem.gradient_of(lambda: [run.loss], self.rest, retain=True)
        for i, part in enumerate(self.rest):
            self.rest[i] = part.to(problem.dtype) * scale
        self.sizes = np.zeros(len(problem.parameters.layers))  # Σ |term| within each layer

    def add(self, chunk: Chunk) -> None:
        problem = self.problem
        for i in chunk.gradients:
            self.rest[i] -= ghost.total(chunk.gradients[i])
        squares, _ = chunk.products(problem.parameters, 1, problem.empty(0, 0))
        self.sizes += squares.flatten(1).clamp(min=0).sqrt().sum(1).cpu().numpy()

    def require_nothing_left(self) -> None:
        problem = self.problem
        squares = torch.stack([squared_norms(part[None]) for part in self.rest], 1)
        errors = problem.parameters.by_layer(squares)[0].sqrt().cpu().numpy()
        tolerance = _HALF_TOLERANCE if problem.is_half else _TOLERANCE
        # A layer whose gradient is zero by symmetry holds only the others' rounding.
        allowed = tolerance * (self.sizes + self.sizes.max() / 100)
        if np.isfinite(errors).all() and (errors > allowed).any():  # an overflow is a result
            raise NotApplicable(NOT_A_SUM)


def by_layers(problem: Problem, experiment: Experiment, budget: int) -> Splitter:
    """Each parameter takes the quickest way that works on the experiment's batch."""
    run = experiment.run
    parameters = problem.parameters
    outputs = {run.output_edges[k][0] for k in experiment.outputs}
    uses = find_uses(
        run.loss, parameters, lambda node, _: (node, 0) in experiment.layouts or node in outputs
    )
    options: dict[Signature, set[Site | None]] = defaultdict(set)
    with problem.continued_pass():
        deltas = run.deltas([(use.node, 0) for use in uses])
        for use, delta in zip(uses, deltas, strict=True):
            if not is_penalty(use.node):
                options[use.signature].add(_site(experiment, use, delta))
    from_outputs = _beyond_rules(problem, run, uses)
    for signature, sites in options.items():
        if len(sites) > 1 or None in sites:
            from_outputs.update(signature.parameters)
    splitter = Splitter(
        problem=problem, budget=budget, outputs=experiment.outputs, from_outputs=from_outputs
    )
    for signature, (site, *_) in options.items():
        if site is not None and not from_outputs.issuperset(signature.parameters):
            splitter.sites[signature] = site
    return tried_on(splitter, run)


def _site(experiment: Experiment, use: Use, delta: Tensor | None) -> Site | None:
    run = experiment.run
    layout = experiment.layouts.get((use.node, 0))
    if layout is None or delta is None:
        return None
    leaf, _ = leaf_of(operand(use.node, use.operand))
    has_own_backward = leaf is not None and internals.n_results(use.node) == 1
    for has_rule, applies in ((True, kind(use.node) in RULES), (False, has_own_backward)):
        if applies:
            site = Site(layout=layout, has_rule=has_rule)
            rows = run.rows(layout, delta.shape)
            with suppress(NotApplicable, RuntimeError):
                add_use(Collector(run.problem.parameters), use, site, delta, rows)
                return site
    return None


def _beyond_rules(problem: Problem, run: BatchPass, uses: list[Use]) -> set[int]:
    """The parameters whose gradient does not arise, or does not end, at the uses."""
    graph = survey(run.loss)
    visible = set(map(id, graph.leaves))
    used = {i for use in uses for i in use.parameters}
    return {
        i
        for i, tensor in enumerate(problem.parameters.tensors)
        if tensor.is_complex()
        or internals.gradient_hooks(tensor)
        or internals.accumulation_hooks(tensor)
        or (i not in used and (id(tensor) in visible or graph.custom_nodes))
    }


def by_receptive_fields(problem: Problem, experiment: Experiment, budget: int) -> Splitter:
    splitter = Splitter(
        problem=problem, budget=budget, outputs=experiment.outputs, by_receptive_fields=True
    )
    if _beyond_rules(problem, experiment.run, splitter.uses(experiment.run)):
        raise NotApplicable("a hook or a custom autograd function may change a gradient")
    return tried_on(splitter, experiment.run)


def one_by_one(problem: Problem, experiment: Experiment, budget: int) -> Splitter:
    everything = set(range(len(problem.parameters.tensors)))
    splitter = Splitter(
        problem=problem, budget=budget, outputs=experiment.outputs, from_outputs=everything
    )
    return tried_on(splitter, experiment.run)


def tried_on(splitter: Splitter, run: BatchPass) -> Splitter:
    """Learn from one example how much room each takes, and what the penalties are."""
    with splitter.problem.continued_pass():
        (chunk,) = splitter.chunks(run, np.arange(1), 1, is_checked=False)
    splitter.entries_each = chunk.entries_held
    return splitter
