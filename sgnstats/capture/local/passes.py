"""The gradients of many draws on one graph, each from its own receptive field."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from math import inf, prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sgnstats.capture.errors import NotApplicable
from sgnstats.capture.local.program import Program, Step, is_mask
from sgnstats.capture.local.rows import Evaluator, Value, n_rows
from sgnstats.capture.per_example.factors import Block
from sgnstats.capture.per_example.receptive import Links, receptive_blocks
from sgnstats.capture.probe import Findings
from sgnstats.capture.request import Request
from sgnstats.capture.trace import internals
from sgnstats.capture.trace.graph import survey
from sgnstats.capture.trace.tape import Tape


class LocalPasses:
    """The model runs once on all examples. Making this raises NotApplicable if that cannot serve."""

    def __init__(self, request: Request, findings: Findings) -> None:
        self.request = request
        self.problem = request.problem
        self.masks: list[Step] = []
        self.evaluator = Evaluator()
        self.links = Links()
        self.entries_touched = 0  # by the last call
        self.output: Value
        if findings.kept is None:
            self._record()
        else:
            assert findings.trace is not None
            self.output = findings.kept.output
            self.target = findings.kept.target
            self.entries_of_whole = findings.trace.tape.work.elements

    @property
    def is_random(self) -> bool:
        return bool(self.masks)

    def _record(self) -> None:
        problem = self.problem
        n_examples = len(problem.source)
        program = Program()
        tape = Tape([])  # which sees hooks
        with problem.fresh_pass(), problem.isolation.without_draws():
            batch = problem.fetch(problem.source.index(np.arange(n_examples)))
            with program.recording(), tape.recording():
                output, target = problem.outputs(batch)
            loss = problem.criterion(output, target)
        if not all(
            isinstance(t, Tensor) and t.shape[:1] == (n_examples,) for t in (output, target)
        ):
            raise NotApplicable("the output is not one row per example")
        if tape.adds_hooks or survey(loss).custom_nodes:
            raise NotApplicable("a hook or a custom autograd function may change a gradient")
        if program.value_of(target) is not target or target.requires_grad:
            raise NotApplicable("the target is computed by the model")
        self.output = program.value_of(output)
        self.target = target
        self.masks = program.masks
        self.entries_of_whole = program.entries
        program.forget_tensors()

    def _keys(self, batches: np.ndarray) -> Tensor:
        offsets = np.arange(len(batches))[:, None] * n_rows(self.output)
        return torch.as_tensor((offsets + batches).ravel(), device=self.problem.device)

    def _mask(self, step: Step, keys: Tensor, seeds: list[tuple[int, ...]]) -> Tensor:
        """Each draw's rows come from its own seed, whichever other draws are computed with it."""
        counts = torch.bincount(keys // n_rows(step), minlength=len(seeds)).tolist()
        width = prod(step.shape[1:])
        is_kept = np.empty(len(keys) * width, bool)
        # Kept if a uniform 32-bit number is at most this.
        limit = round(step.arguments["p"] * 2**32) - 1
        start = 0
        for seed, count in zip(seeds, counts, strict=True):
            size = count * width
            bits = np.random.SFC64([*seed, step.number]).random_raw((size + 1) // 2)
            np.less_equal(bits.view(np.uint32)[:size], limit, out=is_kept[start : start + size])
            start += size
        mask = torch.from_numpy(is_kept.view(np.uint8)).to(self.problem.device, step.dtype)
        return mask.view(len(keys), *step.shape[1:])

    def _forward(
        self, batches: np.ndarray, seeds: list[tuple[int, ...]]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The output's rows, the gradient of each draw's loss at its own rows, and the losses."""
        problem = self.problem
        keys = self._keys(batches)
        output = self.evaluator.rows(self.output, keys, partial(self._mask, seeds=seeds))
        detached = output.detach().requires_grad_()
        targets = self.target[keys % n_rows(self.output)].split(batches.shape[1])
        with problem.continued_pass():
            pairs = zip(detached.split(batches.shape[1]), targets, strict=True)
            losses = torch.stack([problem.criterion(*pair) for pair in pairs])
        if any(leaf is not detached for leaf in survey(losses[0]).leaves):
            raise NotApplicable("the loss itself uses parameters")
        (delta,) = torch.autograd.grad(losses.sum(), detached)
        return output, delta, losses.detach().to(problem.wide)

    def _backward(self, output: Tensor, delta: Tensor, size: int, limit: float) -> dict[int, Block]:
        self.links.entries = 0
        blocks = receptive_blocks(self.problem.parameters, output, delta, limit, size, self.links)
        self.entries_touched = self.evaluator.entries + self.links.entries
        return blocks

    def gradients(
        self, batches: np.ndarray, first: int, repeat: int, out: Tensor, limit: float = inf
    ) -> Tensor:
        """Write each batch's flat gradient to its row of ``out``, and return the losses."""
        size = batches.shape[1]
        seeds = [self.request.key(size, first + k, repeat) for k in range(len(batches))]
        output, delta, losses = self._forward(batches, seeds)
        blocks = self._backward(output, delta, size, limit)
        for i, span in enumerate(self.problem.parameters.spans):
            out[:, span] = blocks[i].dense().values if i in blocks else 0
        return losses

    def terms(
        self, batch: np.ndarray, seed: tuple[int, ...], slots: np.ndarray, scale: float
    ) -> dict[int, Block]:
        """``scale`` times these slots' terms of the gradient of one batch, which shares its masks."""
        output, delta, _ = self._forward(batch[None], [seed])
        index = torch.as_tensor(slots, device=output.device)
        return self._backward(output[index], delta[index] * scale, 1, self.request.budget / 16)

    @contextmanager
    def same_masks(self, batches: np.ndarray, draw: int) -> Iterator[None]:
        """The user's own pass gets this draw's masks, on the rows that it was found to need.

        All other rows keep the masks that torch draws, so a row that was missed shows.
        """
        batch = batches[draw]
        needed = self.evaluator.needed_keys(self.output, self._keys(batch[None]))
        seeds = [self.request.key(len(batch), draw)]
        made = {
            step: (needed[step][0], self._mask(step, needed[step][0], seeds))
            for step in self.masks
            if step in needed
        }
        coming = iter(self.masks)

        def run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = op(*args, **kwargs)
            step = next(coming, None) if is_mask(op, args) else None
            if step in made:
                rows, mask = made[step]
                if result.shape == step.shape:
                    result[rows] = mask
                elif result.shape == (len(batch), *step.shape[1:]):  # a row for each example
                    places = torch.searchsorted(rows, self._keys(batch[None]))
                    result.copy_(mask[places.clamp(max=len(rows) - 1)])
            return result

        with internals.dispatch_mode(run):
            yield
