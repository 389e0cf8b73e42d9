"""The one cache of bound calls, with the C library's view of it, and the count of what they served."""

import ctypes
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from solvers.cuda import native
from solvers.cuda.driver import CudaError
from solvers.cuda.native import structs
from tuner import settings as settings_module
from tuner.forks import fork_safe_lock
from tuner.memo import Memo
from tuner.runtime.binding import EARNING_CALLS, FOREVER, Binding, Use, after_failed_launch
from tuner.runtime.call import Site
from tuner.runtime.find import NoSolverError, NotTunedError
from tuner.select import misses
from tuner.settings import Settings

MOST_ENTRIES = 4096
# Most sizes of a layer that varies never come back. Keeping them all would evict those that do, and give
# Python's garbage collector enough new objects to start a full pass, which stalls a call for 0.2 s or more.
MOST_NEWCOMERS = 512
MOST_USES = 8192  # beyond it, the calls of evicted entries are added up without their problems

Result = TypeVar("Result")


class Entry:
    """How to serve all calls with one key: a binding for y, or one each for dx and dw."""

    def __init__(self, bindings: Sequence[Binding], site: Site | None, has_fallback: bool = True) -> None:
        self.bindings, self.site, self.has_fallback = bindings, site, has_fallback
        self.calls = [binding.call for binding in bindings]
        self.data = structs.Entry(most_served=min(binding.most_calls for binding in bindings))
        self.is_provisional = any(binding.is_provisional for binding in bindings)
        self.served_at_last_sweep = 1
        self.is_gone = False

    def expire_when_ready(self) -> None:
        data = self.data
        for awaited in (binding.awaited for binding in self.bindings):
            for future in awaited:

                def expire(_: Any, awaited: Any = awaited) -> None:
                    if all(each.done() for each in awaited):
                        data.most_served = 0

                future.add_done_callback(expire)

    @property
    def has_earned(self) -> bool:
        """Whether its shape is to get its own best kernel, when it is chosen again."""
        return all(
            each.most_calls == FOREVER or self.data.served >= each.most_calls for each in self.bindings
        )

    def is_usable(self) -> bool:
        """As table.c and pytorch.c decide it."""
        return not self.is_provisional or not (
            self.data.served >= self.data.most_served or (self.site and self.site.is_capturing())
        )

    def describe(self, key: bytes, calls: Sequence[Any]) -> None:
        """Fill in what the C library reads."""
        data = self.data
        data.key, data.key_words = key, len(key) // 8
        for index, call in enumerate(calls):
            if call:
                data.calls[index] = ctypes.pointer(call)
        if self.is_provisional and self.site and self.site.context:
            data.provisional = ctypes.pointer(self.site.context.driver)


# Keys that are bytes come from the C library. The oldest entry comes first.
entries: OrderedDict[Hashable, Entry] = OrderedDict()
_newcomers: dict[Hashable, None] = {}  # the keys of entries that borrow a config, for a size seen first
_seen: Memo[bool] = Memo(4 * MOST_ENTRIES)  # the hashes of such keys. One that comes back may stay
_in_use: list[Entry] = []  # removed, but a thread may still be running them in C
_served: Counter[Use] = Counter()  # by entries that are gone
_lock = fork_safe_lock()
_epoch = 0


def _remove(key: Hashable) -> None:
    """Ctrl-C may strike between any two lines, and must not free an entry that C can still find."""
    if entry := entries.get(key):
        if isinstance(key, bytes):
            native.library().remove(ctypes.addressof(entry.data))
        _in_use.append(entry)
        del entries[key]
    _newcomers.pop(key, None)


def _free_removed() -> None:
    for entry in [each for each in _in_use if not each.data.users]:
        _in_use.remove(entry)
        _count(entry, _served, entry.data.served)
        entry.is_gone = True


def _count(entry: Entry, counts: Counter[Use], calls: int) -> None:
    for use in (binding.use for binding in entry.bindings if binding.use and calls):
        is_kept = use in counts or len(counts) < MOST_USES or counts is not _served
        counts[use if is_kept else use._replace(problem=None)] += calls


def _evict() -> None:
    """Second chance: an entry that has served since the last sweep goes to the back."""
    for _ in range(len(entries)):
        key, entry = next(iter(entries.items()))
        if entry.data.served == entry.served_at_last_sweep:
            break
        entry.served_at_last_sweep = entry.data.served
        entries.move_to_end(key)
    _remove(next(iter(entries)))


def _admit_newcomer(key: Hashable) -> None:
    _seen.remember(hash(key), True)
    _newcomers[key] = None
    if len(_newcomers) > MOST_NEWCOMERS:
        _remove(next(iter(_newcomers)))


def _add(key: Hashable, entry: Entry, epoch: int) -> None:
    with _lock:
        if epoch != _epoch or key is None:  # chosen before a renewal, or with no key: it only counts
            _in_use.append(entry)
        else:
            if key in entries:
                _remove(key)
            elif entry.data.most_served == EARNING_CALLS and hash(key) not in _seen:
                _admit_newcomer(key)
            if len(entries) >= MOST_ENTRIES:
                _evict()
            entries[key] = entry
            if isinstance(key, bytes):
                native.library().insert(ctypes.addressof(entry.data))
        _free_removed()
    entry.expire_when_ready()


def clear() -> None:
    global _epoch
    with _lock:
        _epoch += 1
        _seen.clear()
        for key in list(entries):
            _remove(key)
            _free_removed()


settings_module.on_renewal.append(clear)


def usage() -> Counter[Use]:
    with _lock:
        counts = Counter(_served)
        for entry in (*_in_use, *entries.values()):
            _count(entry, counts, entry.data.served)
    return counts


misses.count_calls_with(lambda: ((use.problem, calls) for use, calls in usage().items()))


def epoch() -> int:
    """Read it before the settings, so that `serve` keeps nothing that was chosen under outdated ones."""
    return _epoch


def serve(
    key: Hashable,
    settings: Settings,
    since_epoch: int,
    make: Callable[[Settings, bool], Entry],
    run: Callable[[Entry], Result],
    publish: Callable[[Entry], bool] = lambda entry: True,
) -> Result:
    """Run a call in Python, with its entry or a new one. If memory runs out, try with less workspace.
    If a launch fails, leave the call to PyTorch where the caller can.

    `make` is also told whether the shape has earned its best kernel. `publish` describes a new entry to the
    C library, and may refuse it.
    """
    known = entries.get(key)
    entry = known if known and known.is_usable() else make(settings, bool(known and known.has_earned))
    while True:
        try:
            result = run(entry)
            break
        except CudaError as error:
            if not (entry.has_fallback and any(entry.calls)):
                raise
            entry = Entry([after_failed_launch(each, error) for each in entry.bindings], entry.site)
        except Exception as error:
            workspace_bytes = max((call.workspace_bytes for call in entry.calls if call), default=0)
            if not (workspace_bytes and entry.site and isinstance(error, entry.site.library.out_of_memory)):
                raise
            mode = "db-only" if settings.find_mode == "db-only" else "fast"
            try:
                entry = make(replace(settings, workspace_limit=workspace_bytes // 2, find_mode=mode), True)
            except (NoSolverError, NotTunedError):
                raise error from None
    with _lock:
        entry.data.served += 1
        if entry.is_gone:  # another thread has evicted it meanwhile, and counted only its earlier calls
            _count(entry, _served, 1)
    if entry is not known:
        _add(key if publish(entry) else None, entry, since_epoch)
    return result
