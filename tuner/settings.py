"""The settings of a process and of a context. The CONVTUNE_* variables are read here alone."""

import contextlib
import ctypes
import itertools
import logging
import operator
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any

import platformdirs

from solvers import registry
from solvers.cuda.compiler import DEFAULT_LIMIT_BYTES, KernelCache
from tuner.log import log, shown_warnings
from tuner.memo import Memo

FIND_MODES = ("adaptive", "fast", "hybrid", "search", "normal", "db-only")
_LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True, eq=False)
class Settings:
    """Equal settings are one object, so the call path can hash them by identity."""

    db: Path
    cache_dir: Path
    find_mode: str
    only_solver: str | None
    workspace_limit: int | None  # bytes
    cache_limit: int  # bytes

    @property
    def kernels(self) -> KernelCache:
        return _kernel_cache(self.cache_dir, self.cache_limit)

    def allows_workspace(self, size_bytes: int) -> bool:
        return self.workspace_limit is None or size_bytes <= self.workspace_limit

    def changed(self, **changes: Any) -> "Settings":
        return _interned(**vars(self) | changes)

    def __reduce__(self) -> tuple[Any, ...]:
        """They are one object in the process that unpickles them too."""
        return _unpickled, (vars(self),)


_kernel_cache = lru_cache(maxsize=16)(KernelCache)
_interned = lru_cache(maxsize=256)(Settings)


def _unpickled(fields: dict[str, Any]) -> Settings:
    return _interned(**fields)


def _path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{name} must be a path, not {value!r}")
    if not os.fspath(value):
        raise ValueError(f"{name} must not be empty")
    return Path(value).expanduser().absolute()


def _one_of(choices: tuple[str, ...], name: str, value: Any) -> str:
    word = value.strip().lower().replace("_", "-") if isinstance(value, str) else value
    if word not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return word


def _solver_filter(name: str, value: Any) -> str | None:
    if not isinstance(value, str):
        raise TypeError(f"{name} must be a solver's name, not {value!r}")
    try:
        registry.select(value.strip())
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    return value.strip() or None


def _size_bytes(name: str, value: Any) -> int:
    if isinstance(value, str) and value.strip().isdecimal():
        return int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < 0:
        error = ValueError if type(value) in (str, int) else TypeError
        raise error(f"{name} must be a whole number of bytes, not {value!r}")
    return operator.index(value)


# setting: (its variable, its reader)
_SOURCES: dict[str, tuple[str, Callable[[str, Any], Any]]] = {
    "db": ("CONVTUNE_DB", _path),
    "cache_dir": ("CONVTUNE_CACHE_DIR", _path),
    "find_mode": ("CONVTUNE_FIND_MODE", partial(_one_of, FIND_MODES)),
    "only_solver": ("CONVTUNE_FIND_ONLY_SOLVER", _solver_filter),
    "workspace_limit": ("CONVTUNE_WORKSPACE_LIMIT", _size_bytes),
    "cache_limit": ("CONVTUNE_CACHE_LIMIT", _size_bytes),
}
_configured: dict[str, Any] = {}
_Overrides = tuple[tuple[str, Any], ...]
_overrides: ContextVar[_Overrides] = ContextVar("convtune_options", default=())
on_renewal: list[Callable[[], None]] = []
# Stands for the `options` in force, in a call's key and on the way to its backward pass. 0 for none. The C
# library calls its `get`, which runs no bytecode: ctypes would swallow a Ctrl-C that was raised there.
options_number: ContextVar[int] = ContextVar("convtune_options_number", default=0)
has_options = ctypes.c_bool()  # until it is true, the C library does not ask
_MAX_NUMBERED, _NUMBER_BITS = 4096, 22
_numbered: Memo[_Overrides] = Memo(_MAX_NUMBERED)
_counter = itertools.count()


def _start_logging() -> None:
    if level := os.environ.get("CONVTUNE_LOG_LEVEL", "").strip():
        log.setLevel(_one_of(_LOG_LEVELS, "CONVTUNE_LOG_LEVEL", level).upper())
        if not log.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("convtune: %(message)s"))
            log.addHandler(handler)


@cache
def _defaults() -> dict[str, Any]:
    _start_logging()
    defaults = dict.fromkeys(_SOURCES) | {
        "db": platformdirs.user_data_path("convtune") / "convtune.db",
        "cache_dir": platformdirs.user_cache_path("convtune"),
        "find_mode": "adaptive",
        "cache_limit": DEFAULT_LIMIT_BYTES,
    }
    for name, (variable, read) in _SOURCES.items():
        if text := os.environ.get(variable, "").strip():
            defaults[name] = read(variable, text)
    return defaults


def _checked(changes: dict[str, Any]) -> dict[str, Any]:
    checked = {}
    for name, value in changes.items():
        if name not in _SOURCES:
            raise TypeError(f"there is no setting called {name!r}: choose from {', '.join(_SOURCES)}")
        if value is not None:
            checked[name] = _SOURCES[name][1](name, value)
        else:
            checked[name] = None if name in ("only_solver", "workspace_limit") else _defaults()[name]
    return checked


@lru_cache(maxsize=256)
def _resolved(overrides: _Overrides) -> Settings:
    return _interned(**(_defaults() | _configured | dict(overrides)))


def current() -> Settings:
    """The settings in force: `options` over `configure` over the environment."""
    return _resolved(_overrides.get())


@lru_cache(maxsize=_MAX_NUMBERED)
def _number_of(overrides: _Overrides) -> int:
    return next(_counter) % (2**_NUMBER_BITS - 1) + 1 if overrides else 0


def numbered(number: int) -> Settings:
    return current() if number == options_number.get() else _resolved(_numbered.get(number, ()))


def configure(**settings: Any) -> None:
    """Set `db`, `cache_dir`, `find_mode`, `only_solver`, `workspace_limit` or `cache_limit` for the process.

    None lifts the filter or the workspace limit, and gives the other settings their defaults.
    """
    _configured.update(_checked(settings))
    renew()


@contextlib.contextmanager
def _overridden(settings: dict[str, Any]) -> Iterator[None]:
    has_options.value = True
    overrides = tuple((dict(_overrides.get()) | settings).items())
    _numbered.remember(number := _number_of(overrides), overrides)
    token, number_token = _overrides.set(overrides), options_number.set(number)
    try:
        yield
    finally:
        _overrides.reset(token)
        options_number.reset(number_token)


def options(**settings: Any) -> contextlib.AbstractContextManager[None]:
    """The settings of `configure`, for this context and the backward pass of what runs in it."""
    return _overridden(_checked(settings))


def using(settings: Settings) -> contextlib.AbstractContextManager[None]:
    """Carry settings into another thread."""
    return _overridden(vars(settings))


def renew() -> None:
    """Make calls choose again, as they must after tuning."""
    _interned.cache_clear()
    _resolved.cache_clear()
    for forget in on_renewal:
        forget()


def reset() -> None:
    """Forget `configure`, and read the environment again."""
    _configured.clear()
    shown_warnings.clear()
    _defaults.cache_clear()
    renew()
