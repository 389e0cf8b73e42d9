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


def checked_name(field: str, value: Any, least: int = 1) -> str:
    if isinstance(value, str) and least <= len(value) <= MAX_NAME_CHARACTERS and value.isprintable():
        return value
    raise ValueError(
        f"{field} must be {least} to {MAX_NAME_CHARACTERS} printable characters, not {value!r:.80}"
    )


def _count(field: str, value: Any) -> int:
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"{field} must be a whole number, not {value!r:.80}")
    return value


def _amount(field: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e300:
        raise ValueError(f"{field} must be a finite number that is not negative, not {value!r:.80}")
    return float(abs(value))


def _time(field: str, value: Any) -> float:
    if _amount(field, value) == 0:
        raise ValueError(f"{field} must be above zero")
    return float(value)


@lru_cache(maxsize=64)
def _sorted_names(field: str, names: tuple[Any, ...]) -> list[str]:
    return sorted(checked_name(field, name) for name in names)


def _integers(field: str, value: Any) -> dict[str, int]:
    if not (
        isinstance(value, Mapping)
        and len(value) <= MAX_PARAMETERS
        and set(map(type, value.values())) <= {int}
        and max(map(abs, value.values()), default=0) < 2**63
    ):
        raise ValueError(f"{field} must map names to integers, not {value!r:.80}")
    return {name: value[name] for name in _sorted_names(field, tuple(value))}


def _optional(check: Callable[[str, Any], Any], field: str, value: Any) -> Any:
    return None if value is None else check(field, value)


to_json = json.JSONEncoder(separators=(",", ":")).encode


@dataclass(frozen=True, kw_only=True)
class _Candidate:
    solver: str
    solver_version: int
    config: Mapping[str, int]
    workspace_bytes: int = 0
    toolchain: str = ""

    def __post_init__(self) -> None:
        checked_name("solver", self.solver)
        _count("solver_version", self.solver_version)
        _count("workspace_bytes", self.workspace_bytes)
        checked_name("toolchain", self.toolchain, least=0)
        self.__dict__["config"] = _integers("config", self.config)

    @property
    def identity(self) -> tuple[Any, ...]:
        """Equal for all trials and records of one config."""
        return (self.solver, self.solver_version, *self.config.items())


@dataclass(frozen=True, kw_only=True)
class Record(_Candidate):
    """A checked and timed config that may serve calls: a row of the find-db."""

    time_us: float

    def __post_init__(self) -> None:
        super().__post_init__()
        self.__dict__["time_us"] = _time("time_us", self.time_us)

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
        super().__post_init__()
        if self.outcome not in OUTCOMES:
            raise ValueError(f"outcome must be one of {OUTCOMES}, not {self.outcome!r:.80}")
        if not isinstance(self.detail, str):
            raise ValueError(f"detail must be text, not {self.detail!r:.80}")
        _count("ordinal", self.ordinal)
        overflowed = isinstance(self.error, float) and not self.error < 1e300
        self.__dict__.update(
            time_us=_optional(_time, "time_us", self.time_us),
            error=None if overflowed else _optional(_amount, "error", self.error),
            detail=self.detail[:MAX_DETAIL_CHARACTERS].encode(errors="replace").decode(),
        )

    @property
    def precedence(self) -> tuple[Any, ...]:
        return (OUTCOMES.index(self.outcome), self.time_us or math.inf, to_json(vars(self)))

    def as_record(self) -> Record:
        if self.outcome != "ok" or self.time_us is None:
            raise ValueError(f"only a timed trial that passed can be a record, and this is {self.outcome}")
        return Record(**{field.name: getattr(self, field.name) for field in fields(Record)})


@dataclass(frozen=True, kw_only=True)
class Search:
    """The summary of one finished search: what it covered, and what it had to beat."""

    solvers: Mapping[str, int]  # each searched solver's version
    complete: bool  # False if a filter or a limit narrowed it
    trial_budget: int | None = None
    time_limit_s: float | None = None
    workspace_limit_bytes: int | None = None
    default_us: float | None = None  # the choice that would have run without tuning
    torch_us: float | None = None  # PyTorch's own kernel
    toolchain: str = ""

    def __post_init__(self) -> None:
        if self.complete not in (False, True):
            raise ValueError(f"complete must be true or false, not {self.complete!r:.80}")
        _optional(_count, "trial_budget", self.trial_budget)
        _optional(_count, "workspace_limit_bytes", self.workspace_limit_bytes)
        checked_name("toolchain", self.toolchain, least=0)
        self.__dict__.update(
            solvers=_integers("solvers", self.solvers),
            complete=bool(self.complete),
            time_limit_s=_optional(_amount, "time_limit_s", self.time_limit_s),
            default_us=_optional(_time, "default_us", self.default_us),
            torch_us=_optional(_time, "torch_us", self.torch_us),
        )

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
        checked_name("device", self.device)
        checked_name("key", self.key)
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
