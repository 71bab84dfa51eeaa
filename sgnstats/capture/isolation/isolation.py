"""Start every pass from the same state, and put everything back at the end.

Comparing all state before each pass would cost as much as the pass. So the first pass shows what
the user's code writes, and only that is reset between passes. :meth:`Isolation.confirm` then
compares everything. If something else has changed, the capture starts again, and this time
everything is compared before each pass.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from itertools import islice, product
from typing import Any

import torch

from sgnstats.capture.errors import NotApplicable, StateDrifted
from sgnstats.capture.isolation.copies import Copies
from sgnstats.capture.isolation.randomness import Randomness
from sgnstats.capture.isolation.reach import Owner, Reach
from sgnstats.capture.isolation.snapshots import Snapshot, TensorSnapshot, restore_together

_MOST_EXAMPLES = 1000
_OBSERVER: ContextVar[Callable[[], None] | None] = ContextVar("observer", default=None)


@contextmanager
def observing_passes(observer: Callable[[], None]) -> Iterator[None]:
    """Call ``observer`` before each pass of this thread. It must not draw random numbers."""
    token = _OBSERVER.set(observer)
    try:
        yield
    finally:
        _OBSERVER.reset(token)


def _start(tensor: torch.Tensor) -> int | None:
    try:
        return tensor.data_ptr()
    except RuntimeError:  # it is sparse
        return None


class Isolation:
    """A context in which the objects given to :meth:`watch` may be used freely.

    ``spare_room`` limits the bytes of the tensors that are copied before anything writes to them.
    """

    def __init__(self, device: torch.device, budget: int, spare_room: int | None = None) -> None:
        self._undo = ExitStack()
        self._randomness = Randomness(device)
        self._reach = Reach(self._randomness, self._undo)
        self._copies = Copies(budget, self._undo, spare_room)
        self._unchanged: dict[Snapshot, Owner] = {}
        self._tensors: dict[int, TensorSnapshot] = {}  # by the id of the tensor
        self._written: list[Snapshot] = []  # reset before each pass
        self._tallies: list[Snapshot] = []  # the script's counters and logs, which run on
        self._examples: set[Snapshot] = set()  # those that watch_examples has added
        self._n_examples_watched = 0
        self._changes_examples = False
        self._compares_always = False
        self._resets_tallies = False
        self._needs_seeds = True
        self.holds_graphs = False  # whether a watched tensor is part of a pending backward pass

    def __enter__(self) -> "Isolation":
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if self._copies.has_locked_arrays and error is not None and "read-only" in str(error):
            error.add_note(
                "A capture makes large numpy arrays read-only, since it could not put them back. "
                "Copy a row before you change it, or raise memory_budget if a module holds it."
            )
        with self._undo:
            self._restore()

    @property
    def randomness(self) -> Randomness:
        return self._randomness

    @property
    def is_random(self) -> bool:
        return self._randomness.is_used

    @property
    def draws_entropy(self) -> bool:
        return self._randomness.draws_entropy

    def writes_tensors(self, other_than: Iterable[torch.Tensor]) -> bool:
        """Whether a pass writes to any memory but that of these tensors."""
        written = [s.tensor for s in self._written if isinstance(s, TensorSnapshot)]
        excused = set(map(_start, other_than))
        return not excused.issuperset(map(_start, written)) or self._copies.has_announced

    @property
    def has_running_tallies(self) -> bool:
        return bool(self._tallies) and not self._resets_tallies

    @property
    def has_unwatched_examples(self) -> bool:
        """If the first thousand that are read stay unchanged, the rest are trusted to."""
        is_trusted = self._n_examples_watched > _MOST_EXAMPLES and not self._changes_examples
        return bool(self._reach.shelves) and not is_trusted

    @property
    def unguarded(self) -> list[Any]:
        """The iterators and queues that were met where no proxy could take their place."""
        return self._reach.unguarded

    @property
    def in_threads(self) -> list[Any]:
        """What was met that another thread works on, and that therefore is not put back."""
        return self._reach.in_threads

    def has_changed(self, tensor: torch.Tensor) -> bool:
        return self._tensors[id(tensor)].has_changed()

    def watch(self, roots: Mapping[Owner, Iterable[Any]]) -> None:
        """Take snapshots of ``roots``, and of all that they reach."""
        reach = self._reach
        try:
            reach.visit(roots)
        finally:
            self._unchanged |= reach.snapshots
            self._unchanged.update(reach.tensors.items())
        self._tensors.update((id(snapshot.tensor), snapshot) for snapshot in reach.tensors)
        self.holds_graphs |= not all(snapshot.is_leaf for snapshot in reach.tensors)
        self._copies.cover_tensors(reach.tensors)
        for array, owner in sorted(reach.arrays, key=lambda entry: entry[0].nbytes):
            if (snapshot := self._copies.cover_array(array, owner)) is not None:
                self._unchanged[snapshot] = Owner.MODEL
        reach.snapshots.clear()
        reach.tensors.clear()
        reach.arrays.clear()

    def watch_examples(self, keys: list[Any]) -> None:
        """Before these examples are read, watch them in the containers too long to watch whole."""
        self._n_examples_watched += len(keys)
        items = []
        for shelf, key in product(self._reach.shelves, keys):
            look_up: Any = dict.get if isinstance(shelf, dict) else list.__getitem__
            with suppress(LookupError, TypeError):
                items.append(look_up(shelf, key))
        n_known = len(self._unchanged)
        self.watch({Owner.DATA: items})
        self._examples.update(islice(reversed(self._unchanged), len(self._unchanged) - n_known))

    def fresh_pass(self, key: tuple[int, ...]) -> AbstractContextManager[Any]:
        """Reset the state and seed the generators by ``key``. The pass runs in the context."""
        if self._compares_always:
            self.learn()
        restore_together((*self._written, *self._copies.announced))
        self._copies.announced.clear()
        self._randomness.seed(key, idle_too=self._needs_seeds or self._compares_always)
        self._needs_seeds = False
        return self.guarded()

    def guarded(self) -> AbstractContextManager[Any]:
        """The context for user's code that runs outside a pass."""
        if observer := _OBSERVER.get():
            observer()
        barrier = self._copies.barrier
        return barrier if barrier.guarded or self._reach.shelves else nullcontext()

    @contextmanager
    def first_pass(self) -> Iterator[None]:
        """Around the pass from which is learnt what the user's code writes and draws from."""
        self._needs_seeds = True
        with self._randomness.noticing_entropy():
            yield
        self.learn()

    @contextmanager
    def without_draws(self) -> Iterator[None]:
        """Raise NotApplicable if any generator is drawn from within this block."""
        before = self._randomness.fingerprints()
        yield
        if self._randomness.fingerprints() != before:
            raise NotApplicable("the model or the loss has other randomness than dropout")

    def seed_all(self, key: tuple[int, ...]) -> None:
        self._randomness.seed(key, idle_too=True)

    def _changed(self) -> list[Snapshot]:
        return [snapshot for snapshot in list(self._unchanged) if snapshot.has_changed()]

    @contextmanager
    def keeping_changes(self) -> Iterator[None]:
        """What is first changed within this block is not a pass's doing, and is not put back."""
        before = set(self._changed())
        try:
            yield
        finally:
            for snapshot in set(self._changed()) - before:
                del self._unchanged[snapshot]

    def learn(self) -> bool:
        """Compare everything, and reset from now on what has changed. True if any of it is new."""
        n_known = len(self._written)
        announced = self._copies.announced
        changed = [snapshot for snapshot in self._changed() if snapshot not in announced]
        self._changes_examples |= not self._examples.isdisjoint([*changed, *announced])
        for snapshot in changed:
            is_scripts = self._unchanged.pop(snapshot) is Owner.SCRIPT
            is_tally = is_scripts and not self._resets_tallies
            (self._tallies if is_tally else self._written).append(snapshot)
        self._written += [tally for tally in self._tallies if not tally.change_is_plain()]
        self._tallies = [tally for tally in self._tallies if tally.change_is_plain()]
        new_generators = self._randomness.learn()
        return new_generators or len(self._written) > n_known

    def confirm(self) -> None:
        """Raise StateDrifted unless each pass since :meth:`learn` started from the same state."""
        if self.learn() and not self._compares_always:
            self._compares_always = True
            raise StateDrifted
        # The script's counters have run on, so that a limit on the number of calls has had its
        # say. But the gradient may depend on one in a single draw, which no check would meet.
        counters = [tally for tally in self._tallies if not tally.is_longer_log()]
        if counters:
            self._written += counters
            self._tallies = [tally for tally in self._tallies if tally not in counters]
            raise StateDrifted

    def reset_tallies_too(self) -> None:
        """For when the gradient turns out to depend on one of the script's counters or logs."""
        self._resets_tallies = True
        self._written += self._tallies
        self._tallies = []

    def _restore(self) -> None:
        """Put everything back. Only a log in the script, which the gradient ignores, may grow."""
        changed = self._changed()
        unread = [s for s in changed if self._unchanged[s] is Owner.SCRIPT] + self._tallies
        logs = set() if self._resets_tallies else {s for s in unread if s.is_longer_log()}
        due = [s for s in (*self._written, *self._tallies, *changed) if s not in logs]
        lost = [s.name for s in due if isinstance(s, TensorSnapshot) and s.was_written_unseen()]
        with ExitStack() as steps:  # one that fails does not keep the others from running
            steps.callback(self._randomness.restore)
            for snapshot in due:
                steps.callback(snapshot.restore)
        if lost:
            raise RuntimeError(
                f"A kernel outside torch wrote to {lost[0]!r}, which was too large to be copied "
                "beforehand and is now changed. Raise memory_budget, and keep it in a module."
            )
