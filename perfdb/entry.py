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
    **dict.fromkeys(("error", "time_limit_s"), _AMOUNT),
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
        return (
            not self.complete,
            self.torch_us or math.inf,
            self.default_us or math.inf,
            to_json(vars(self)),
        )


Row = TypeVar("Row", Record, Trial, Search)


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

    def __post_init__(self) -> None:
        checked("device", self.device)
        checked("key", self.key)
        trials = _distinct(self.trials)
        unsafe = {trial.identity for trial in trials if trial.outcome in UNSAFE_OUTCOMES}
        records = (record for record in _distinct(self.records) if record.identity not in unsafe)
        self.__dict__.update(
            records=tuple(sorted(records, key=lambda record: record.precedence)),
            searches=tuple(sorted(_distinct(self.searches), key=lambda search: search.precedence)),
            trials=tuple(sorted(trials, key=lambda trial: (trial.ordinal, trial.identity))),
        )

    def __bool__(self) -> bool:
        return bool(self.records or self.searches or self.trials)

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

    def merged(self, other: "Entry") -> "Entry":
        """All that either knows. Order and repetition make no difference."""
        return replace(
            self,
            records=self.records + other.records,
            searches=self.searches + other.searches,
            trials=self.trials + other.trials,
        )

    def updated(self, fresh: "Entry") -> "Entry":
        """Like `merged`, but a complete search's times replace the earlier ones of the same configs.

        Its finalists raced each other, which an older time from a quieter moment must not overrule.
        """
        raced = {record.identity for record in fresh.records} if fresh.complete else set()
        repeated = {search.identity for search in fresh.searches}
        return replace(
            self,
            records=tuple(record for record in self.records if record.identity not in raced),
            searches=tuple(search for search in self.searches if search.identity not in repeated),
        ).merged(fresh)


# Each kind of row, by its field in `Entry`, which is also its table's name.
ROW_TYPES: dict[str, type[Record | Search | Trial]] = {"records": Record, "searches": Search, "trials": Trial}
