"""The cache of bound calls, which the C library reads too, and the count of what they have served."""

import ctypes
import os
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from solvers.cuda import native
from solvers.cuda.native import structs
from tuner import settings
from tuner.forks import fork_safe_lock
from tuner.memo import Memo
from tuner.runtime.call import BoundCall, Call
from tuner.select import misses
from tuner.select.choice import Solution
from tuner.select.decide import FOREVER, HOT_CALLS
from tuner.settings import Settings

MAX_ENTRIES = 4096
# Most sizes of a layer that varies never come back. Keeping them all would evict those that do, and give
# Python's garbage collector enough new objects to start a full pass, which stalls a call for 0.2 s or more.
MAX_ON_PROBATION = 128
MAX_USES = 8192  # beyond it, the calls of evicted entries are added up without their problems


class Use(NamedTuple):
    """What serves a problem. `source` is a solution's, or the reason why PyTorch runs it."""

    key: str | None  # not the problem, which would leave a dozen objects behind for each size
    solver: str
    source: str


class Binding(NamedTuple):
    """A decision that has been carried out."""

    bound: BoundCall | None = None  # None where PyTorch's kernel runs
    use: Use | None = None  # None for what is not convtune's business
    max_calls: int = FOREVER  # it expires after so many calls,
    builds: Sequence[Future[None]] = ()  # or when these are done
    call: Call | None = None
    best: Solution | None = None  # as in `Decision`
    measure_under: Settings | None = None  # where the job may measure it


class Entry:
    """How to serve all calls with one key: one binding, or one each for a convolution's gradients."""

    def __init__(self, bindings: Sequence[Binding]) -> None:
        self.bindings, self.bound = bindings, [binding.bound for binding in bindings]
        self.max_calls = min(binding.max_calls for binding in bindings)
        self.data = structs.Entry(max_served=self.max_calls)
        self.served_at_last_sweep, self.served_at_last_tick, self.is_freed = 1, 0, False
        # A graph capture must not record a choice that is about to be replaced.
        temporary = (binding.call for binding in bindings if binding.max_calls < FOREVER or binding.builds)
        self._temporary = next((call for call in temporary if call and call.context), None)
        if self._temporary:
            self.data.temporary = ctypes.pointer(self._temporary.context.driver)
        for binding in bindings:
            _expire_when_done(self.data, binding.builds)

    @property
    def is_hot(self) -> bool:
        limits = (binding.max_calls for binding in self.bindings)
        return all(limit == FOREVER or self.data.served >= limit for limit in limits)

    def is_usable(self) -> bool:
        """As `convtune_acquire` and pytorch.c's `look_up` see it."""
        has_expired = self.data.served >= self.data.max_served
        return not (has_expired or (self._temporary and self._temporary.is_capturing()))


def _expire_when_done(data: Any, builds: Sequence[Future[None]]) -> None:
    def expire(_: Future[None]) -> None:
        if all(build.done() for build in builds):
            data.max_served = 0

    for build in builds:
        build.add_done_callback(expire)


# Keys that are bytes come from the C library. The oldest entry comes first.
entries: OrderedDict[Hashable, Entry] = OrderedDict()
_on_probation: dict[Hashable, None] = {}  # the keys of sizes that are new, and not hot yet
_seen: Memo[bool] = Memo(4 * MAX_ENTRIES)  # their hashes. A size that comes back skips probation
_removed: list[Entry] = []  # a thread may still be running these in C
_served: Counter[Use] = Counter()  # by entries that have been freed
times: Memo[tuple[str, float, float | None]] = Memo(MAX_USES)  # by key: a solver, its time, PyTorch's
_lock = fork_safe_lock()
epoch = 0  # read it before the settings, so that `add` keeps nothing that was chosen under outdated ones


def _remove(key: Hashable) -> None:
    """Ctrl-C may strike between any two lines, and must not free an entry that C can still find."""
    if entry := entries.get(key):
        if isinstance(key, bytes):
            native.library().remove(ctypes.addressof(entry.data))
        _removed.append(entry)
        del entries[key]
    _on_probation.pop(key, None)


def _free_removed() -> None:
    for entry in [entry for entry in _removed if not entry.data.users]:
        _removed.remove(entry)
        _count(entry, _served, entry.data.served)
        entry.is_freed = True


def _count(entry: Entry, counts: Counter[Use], calls: int) -> None:
    for use in (binding.use for binding in entry.bindings if binding.use and calls):
        is_kept = use in counts or len(counts) < MAX_USES or counts is not _served
        counts[use if is_kept else use._replace(key=None)] += calls


def _evict() -> None:
    """Second chance: an entry that has served since the last sweep goes to the back."""
    for _ in range(len(entries)):
        key, entry = next(iter(entries.items()))
        if entry.data.served == entry.served_at_last_sweep:
            break
        entry.served_at_last_sweep = entry.data.served
        entries.move_to_end(key)
    _remove(next(iter(entries)))


def add(key: Hashable, entry: Entry, chosen_in_epoch: int) -> None:
    """An entry without a key, or from an earlier epoch, is only counted."""
    with _lock:
        if chosen_in_epoch != epoch or key is None:
            _removed.append(entry)
        else:
            if key in entries:
                _remove(key)
            elif entry.max_calls == HOT_CALLS and hash(key) not in _seen:
                _seen.remember(hash(key), True)
                _on_probation[key] = None
                if len(_on_probation) > MAX_ON_PROBATION:
                    _remove(next(iter(_on_probation)))
            if len(entries) >= MAX_ENTRIES:
                _evict()
            entries[key] = entry
            if isinstance(key, bytes):
                entry.data.key, entry.data.key_words = key, len(key) // 8
                native.library().insert(ctypes.addressof(entry.data))
        _free_removed()


def count_call(entry: Entry) -> None:
    """For a call that Python has served. The C library counts its own."""
    with _lock:
        entry.data.served += 1
        if entry.is_freed:  # another thread has evicted it meanwhile, and counted only its earlier calls
            _count(entry, _served, 1)


def clear() -> None:
    global epoch
    with _lock:
        epoch += 1
        _seen.clear()
        for key in list(entries):
            _remove(key)
            _free_removed()


def snapshot() -> list[Entry]:
    with _lock:
        return [*entries.values()]


def usage() -> Counter[Use]:
    """The calls of this process alone."""
    with _lock:
        counts = Counter(_served)
        for entry in (*_removed, *entries.values()):
            _count(entry, counts, entry.data.served)
    return +counts


settings.on_renewal.append(clear)
misses.calls_so_far = lambda: ((use.key, calls) for use, calls in usage().items())
os.register_at_fork(after_in_child=lambda: _served.subtract(usage()))  # the parent reports those
