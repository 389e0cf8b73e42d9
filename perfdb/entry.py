"""What is known about one problem on one device, as plain values that are checked when made."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache
from typing import Any, TypeVar

# When two trials of one config disagree, the earlier outcome here stands.
OUTCOMES = ("wrong", "fault", "hang", "ok", "compile-error", "out-of-memory")
# One of these, seen once, bars the config from being a record.
UNSAFE_OUTCOMES = ("wrong", "fault", "hang")
UNRUN_OUTCOMES = ("compile-error", "out-of-memory")  # which may be the fault of the machine
MAX_NAME_CHARACTERS = 1000
MAX_DETAIL_CHARACTERS = 2000
MAX_PARAMETERS = 200


to_json = json.JSONEncoder(separators=(",", ":")).encode


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) <= MAX_NAME_CHARACTERS and value.isprintable()


_are_names = lru_cache(maxsize=64)(lambda names: all(map(_is_name, names)))  # a solver's never change


def _is_amount(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 1e300


def _is_integers(value: Any) -> bool:
    return (
        isinstance(value, Mapping)
        and len(value) <= MAX_PARAMETERS
        and _are_names(tuple(value))
        and set(map(type, value.values())) <= {int}
        and max(map(abs, value.values()), default=0) < 2**63
    )


# What a field must be: in words, as a test, and the function that gives its stored form.
_NAME = f"1 to {MAX_NAME_CHARACTERS} printable characters", _is_name, str
_COUNT = "a whole number", lambda x: type(x) is int and 0 <= x < 2**63, int
_AMOUNT = "a finite number that is not negative", _is_amount, float
_TIME = "a finite number above zero", lambda x: _is_amount(x) and x > 0, float
_INTEGERS = "a map of names to integers", _is_integers, lambda x: dict(sorted(x.items()))
_RULES: dict[str, tuple[str, Callable[[Any], bool], Callable[[Any], Any]]] = {
    **dict.fromkeys(("device", "key", "solver"), _NAME),
    **dict.fromkeys(("solver_version", "workspace_bytes", "workspace_limit_bytes"), _COUNT),
    **dict.fromkeys(("ordinal", "trial_budget"), _COUNT),
    **dict.fromkeys(("error", "time_limit_s", "measured_at"), _AMOUNT),
    **dict.fromkeys(("time_us", "default_us", "torch_us"), _TIME),
    **dict.fromkeys(("config", "solvers"), _INTEGERS),
    "toolchain": (f"empty, or {_NAME[0]}", lambda x: x == "" or _is_name(x), str),
    "outcome": (f"one of {OUTCOMES}", OUTCOMES.__contains__, str),
    "complete": ("true or false", (False, True).__contains__, bool),
    "detail": ("text", lambda x: isinstance(x, str), lambda x: _valid_unicode(x[:MAX_DETAIL_CHARACTERS])),
}


def _valid_unicode(text: str) -> str:
    return text.encode(errors="replace").decode()


def checked(field: str, value: Any) -> Any:
    """The value as it is stored. Raises ValueError if the field cannot hold it."""
    meaning, is_valid, stored = _RULES[field]
    if not is_valid(value):
        raise ValueError(f"{field} must be {meaning}, not {value!r:.80}")
    return stored(value)


class _Checked:
    def __post_init__(self) -> None:
        """Only a field whose default is None may be None."""
        values = vars(self)
        for field, value in values.items():
            if value is not None or getattr(type(self), field, ...) is not None:
                values[field] = checked(field, value)


@dataclass(frozen=True, kw_only=True)
class _Candidate(_Checked):
    solver: str
    solver_version: int
    config: Mapping[str, int]
    workspace_bytes: int = 0
    toolchain: str = ""

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for all trials and records of one config."""
        return (self.solver, self.solver_version, *self.config.items())


@dataclass(frozen=True, kw_only=True)
class Record(_Candidate):
    """A checked and timed config that may serve calls: a row of the find-db."""

    time_us: float

    @property
    def precedence(self) -> tuple[Any, ...]:
        return (self.time_us, self.workspace_bytes, self.identity, self.toolchain)


@dataclass(frozen=True, kw_only=True)
class JobRecord(Record):
    """A record that a running job measured on its own operands, in less time and more noise than a search."""

    torch_us: float | None = None  # PyTorch's own kernel, timed in turns with this one
    measured_at: float  # in seconds since 1970

    @property
    def precedence(self) -> tuple[Any, ...]:
        return (*super().precedence, self.torch_us or math.inf)


@dataclass(frozen=True, kw_only=True)
class Trial(_Candidate):
    """One config that a search tried: a row of the perf-db."""

    outcome: str
    time_us: float | None = None
    error: float | None = None  # against the reference; None unless it is a finite number
    detail: str = ""  # why it failed
    ordinal: int = 0  # its place among the problem's trials

    def __post_init__(self) -> None:
        if isinstance(self.error, float) and not self.error < 1e300:
            vars(self)["error"] = None
        super().__post_init__()

    @property
    def precedence(self) -> tuple[Any, ...]:
        return (OUTCOMES.index(self.outcome), self.time_us or math.inf, to_json(vars(self)))

    def as_record(self) -> Record:
        if self.outcome != "ok" or self.time_us is None:
            raise ValueError(f"only a timed trial that passed can be a record, and this is {self.outcome}")
        return Record(**{field.name: getattr(self, field.name) for field in fields(Record)})


@dataclass(frozen=True, kw_only=True)
class Search(_Checked):
    """The summary of one finished search: what it covered, and what it had to beat."""

    solvers: Mapping[str, int]  # each searched solver's version
    complete: bool  # False if a filter or a limit narrowed it
    trial_budget: int | None = None
    time_limit_s: float | None = None
    workspace_limit_bytes: int | None = None
    default_us: float | None = None  # the choice that would have run without tuning
    torch_us: float | None = None  # PyTorch's own kernel
    toolchain: str = ""

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for searches that covered the same ground."""
        limits = (self.trial_budget, self.time_limit_s, self.workspace_limit_bytes)
        return (self.complete, *limits, *self.solvers.items())

    @property
    def precedence(self) -> tuple[Any, ...]:
        times_us = self.torch_us or math.inf, self.default_us or math.inf
        return (not self.complete, *times_us, to_json(vars(self)))


Row = TypeVar("Row", Record, JobRecord, Trial, Search)


def _distinct(rows: Iterable[Row]) -> list[Row]:
    """One row for each identity, whatever the order that they come in."""
    kept: dict[tuple[Any, ...], Row] = {}
    for row in rows:
        rival = kept.setdefault(row.identity, row)
        if rival is not row and rival != row and row.precedence < rival.precedence:
            kept[row.identity] = row
    return list(kept.values())


def best_records(records: Iterable[Record]) -> tuple[Record, ...]:
    """Each solver's fastest record, and its slower ones that need less workspace. Fastest first."""
    least_bytes: dict[tuple[str, int], int] = {}
    best = []
    for record in sorted(records, key=lambda record: record.precedence):
        solver = (record.solver, record.solver_version)
        if record.workspace_bytes < least_bytes.get(solver, math.inf):
            least_bytes[solver] = record.workspace_bytes
            best.append(record)
    return tuple(best)


@dataclass(frozen=True)
class Entry:
    """One problem on one device. Records are fastest first, and trials in the order they ran.

    Rows of every solver version are kept side by side, so a reader picks the current ones.
    """

    device: str
    key: str
    records: tuple[Record, ...] = ()
    searches: tuple[Search, ...] = ()
    trials: tuple[Trial, ...] = ()
    job_records: tuple[JobRecord, ...] = ()  # only the latest measurement's, so no noisy one lasts

    def __post_init__(self) -> None:
        checked("device", self.device)
        checked("key", self.key)
        trials = _distinct(self.trials)
        unsafe = {trial.identity for trial in trials if trial.outcome in UNSAFE_OUTCOMES}
        latest = max((record.measured_at for record in self.job_records), default=0)

        def safe(records: Iterable[Row]) -> tuple[Row, ...]:
            kept = (record for record in _distinct(records) if record.identity not in unsafe)
            return tuple(sorted(kept, key=lambda record: record.precedence))

        vars(self).update(
            records=safe(self.records),
            job_records=safe(record for record in self.job_records if record.measured_at == latest),
            searches=tuple(sorted(_distinct(self.searches), key=lambda search: search.precedence)),
            trials=tuple(sorted(trials, key=lambda trial: (trial.ordinal, trial.identity))),
        )

    def __len__(self) -> int:
        """Its rows in all tables."""
        return len(self.records) + len(self.searches) + len(self.trials) + len(self.job_records)

    @property
    def complete(self) -> bool:
        """Whether any search was complete. If none was, a better record may exist elsewhere."""
        return any(search.complete for search in self.searches)

    @property
    def torch_us(self) -> float | None:
        return min((search.torch_us for search in self.searches if search.torch_us), default=None)

    @property
    def default_us(self) -> float | None:
        return next((search.default_us for search in self.searches if search.default_us), None)

    def current_records(self, versions: Mapping[str, int]) -> list[Record]:
        """The records of these versions of these solvers, fastest first."""
        return [record for record in self.records if versions.get(record.solver) == record.solver_version]

    @property
    def ranked_records(self) -> list[Record]:
        """Both kinds, best first. A job's come after those of a complete search, whatever their times."""
        both = [*self.records, *self.job_records]
        return both if self.complete else sorted(both, key=lambda record: record.time_us)

    def winner(self, versions: Mapping[str, int]) -> Record | None:
        """The best record of these versions of these solvers."""
        current = (row for row in self.ranked_records if versions.get(row.solver) == row.solver_version)
        return next(current, None)

    def without(self, is_dropped: Callable[[str, int], bool]) -> "Entry":
        """Without the rows of some solvers, given by name and version. Searches no longer vouch for those."""
        rows: dict[str, Any] = {
            table: [row for row in getattr(self, table) if not is_dropped(row.solver, row.solver_version)]
            for table in ("records", "trials", "job_records")
        }
        searches = []
        for search in self.searches:
            solvers = {name: at for name, at in search.solvers.items() if not is_dropped(name, at)}
            if solvers == search.solvers:
                searches.append(search)
            elif solvers:
                searches.append(replace(search, solvers=solvers, complete=False))
        return replace(self, searches=tuple(searches), **rows)

    def merged(self, other: "Entry") -> "Entry":
        """All that either knows. Order and repetition make no difference."""
        return replace(self, **{table: getattr(self, table) + getattr(other, table) for table in ROW_TYPES})

    def updated(self, fresh: "Entry", afresh: bool = False) -> "Entry":
        """Like `merged`, but a complete search's times replace the earlier ones of the same configs.

        Its finalists raced each other, which an older time from a quieter moment must not overrule.
        With `afresh`, a complete search replaces all rows of the solvers that it could run. A narrowed one
        replaces only the trials that it repeated, so that it cannot displace a better record.
        PyTorch's time stays until it is measured again.
        """
        searches = tuple(replace(row, torch_us=row.torch_us or self.torch_us) for row in fresh.searches)
        kept = self
        if afresh and fresh.complete:
            tried = {trial.solver for trial in fresh.trials}
            unable = tried - {trial.solver for trial in fresh.trials if trial.outcome not in UNRUN_OUTCOMES}
            searched = {solver for search in searches for solver in search.solvers.items()}
            kept = self.without(lambda name, version: (name, version) in searched and name not in unable)
        return replace(
            kept,
            records=_not_repeated(kept.records, fresh.records if fresh.complete else ()),
            searches=_not_repeated(kept.searches, searches),
            trials=_not_repeated(kept.trials, fresh.trials if afresh else ()),
            job_records=() if fresh.job_records else kept.job_records,  # whatever the machines' clocks say
        ).merged(replace(fresh, searches=searches))


def _not_repeated(rows: Iterable[Row], fresh: Iterable[Row]) -> tuple[Row, ...]:
    repeated = {row.identity for row in fresh}
    return tuple(row for row in rows if row.identity not in repeated)


# Each kind of row, by its field in `Entry`, which is also its table's name.
ROW_TYPES: dict[str, type[Record | Search | Trial]] = {
    "records": Record,
    "searches": Search,
    "trials": Trial,
    "job_records": JobRecord,
}
