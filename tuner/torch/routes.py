"""Decides, for each problem of a converted layer, between convtune's kernel and PyTorch's."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from solvers.device import Device
from solvers.problem import Problem
from tuner.runtime import misses, records, runners
from tuner.runtime.arguments import Function
from tuner.runtime.call import MAX_CALLS, Arrays, Call, Site, signature
from tuner.runtime.choice import Choice
from tuner.runtime.find import NoSolverError
from tuner.runtime.layout import suggests_channels_last
from tuner.runtime.memo import Memo
from tuner.settings import Settings, log

# While a model is surveyed, its layers list their calls here, and PyTorch computes them.
survey: ContextVar[list[tuple[torch.nn.Module | None, Site, bool]] | None] = ContextVar(
    "survey", default=None
)


@dataclass(frozen=True)
class Route:
    call: Call | None  # None where PyTorch's kernel runs
    channels_last: bool
    is_hopeless: bool = False  # the backward pass will be PyTorch's too
    is_final: bool = True  # False if a search had to be put off


_routes: Memo[Route] = Memo(MAX_CALLS)


def pytorch_layout(x: torch.Tensor, w: torch.Tensor) -> bool:
    """Whether PyTorch's own result would be channels last. Later `view` calls rely on it."""
    return x.dim() > 3 and (
        suggests_channels_last(x.shape, x.stride()) or suggests_channels_last(w.shape, w.stride())
    )


@lru_cache(maxsize=64)
def is_promising(device: Device, settings: Settings) -> bool:
    """Whether any layer may be convtune's on this device without being forced."""
    return device.is_gpu and (
        settings.find_mode != "fast"
        or records.ships_records_for(device)
        or device.name in records.user_records(settings).devices()
    )


def decide(
    problem: Problem, device: Device, settings: Settings, force: bool, choose: Callable[[], Choice]
) -> Choice | str:
    """What `choose` gives, or why the problem stays with PyTorch."""
    if not force and not device.is_gpu:
        return "PyTorch's CPU kernels are faster"
    may_predict = force or settings.find_mode != "fast" or records.ships_records_for(device)
    if not may_predict and not records.known(problem, device, settings).solutions:
        return f"untuned, and no records are shipped for {device.name}"
    try:
        choice = choose()
    except NoSolverError as error:
        return str(error)
    ours_us = choice.best.time_us
    theirs_us = None if force or not ours_us else records.pytorch_time_us(problem, device, settings)
    if ours_us and theirs_us and theirs_us < ours_us:
        return f"PyTorch measured {theirs_us:.1f} us against {ours_us:.1f}"
    return choice


def _note_misses(problem: Problem, settings: Settings, with_backward: bool) -> None:
    """A layer that PyTorch runs whole never shows its backward problems, which tuning should know too."""
    misses.note(problem, settings.db)
    for direction in ("fwd", "bwd-data", "bwd-weights") if with_backward else ():
        if direction != problem.direction:
            plain = replace(problem, direction=direction, bias=False, residual=False, activation=None)
            misses.note(plain, settings.db)


def _site(function: Function, arrays: Arrays, options: Sequence[Any], channels_last: bool) -> Site | None:
    try:
        site = Site(function, arrays, options, channels_last)
    except (ValueError, TypeError) as error:  # PyTorch runs it, or raises its own error
        log.info("a layer stays with PyTorch: %s", error)
        return None
    return None if site.request.is_empty else site


def route(
    layer: torch.nn.Module | None,
    function: Function,
    arrays: Arrays,
    options: Sequence[Any],
    channels_last: bool | None,
    force: bool,
    settings: Settings,
    needs_grad: bool = False,
) -> Route:
    """How to run one call. Without `channels_last`, the layout is the one that PyTorch would choose."""
    key = signature(function, arrays, options, settings), channels_last, force, needs_grad
    surveyed = survey.get()
    if surveyed is None and (known := _routes.get(key)):
        return known
    if channels_last is None:
        channels_last = pytorch_layout(*arrays[:2])
    site = _site(function, arrays, options, channels_last)
    if not site:
        return Route(None, channels_last, is_hopeless=True)
    if surveyed is not None:
        surveyed.append((layer, site, force))
        return Route(None, channels_last)

    choices: list[Choice] = []

    def choose() -> Choice:
        choices.append(site.choose(settings))
        return choices[0]

    problem = site.request.problem
    verdict = decide(problem, site.device, settings, force, choose)
    if isinstance(verdict, str):
        log.info("%s: PyTorch's kernel (%s)", problem, verdict)
        found = Route(None, channels_last, is_hopeless=not (force or is_promising(site.device, settings)))
        if site.device.is_gpu and not choices:
            _note_misses(problem, settings, with_backward=needs_grad and found.is_hopeless)
    else:
        found = Route(site.bind(*runners.load(verdict, site.ordinal, settings)), channels_last)
    if not all(choice.is_final for choice in choices):
        return replace(found, is_final=False)
    if key[0]:
        _routes.remember(key, found)
    return found
