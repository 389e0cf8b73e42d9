"""Decides, for each problem of a PyTorch program, between convtune's kernel and PyTorch's."""

import os
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from solvers import registry
from solvers.device import Device
from solvers.problem import Problem
from tuner.runtime.arguments import Function, Options
from tuner.runtime.binding import Binding, bind, declined, no_objection
from tuner.runtime.call import Arrays, Site
from tuner.runtime.find import NoSolverError, NotTunedError
from tuner.runtime.layout import suggests_channels_last
from tuner.select import misses, records
from tuner.select.choice import Solution
from tuner.settings import Settings, log
from tuner.torch import db_only
from tuner.torch.scope import FORCED, SURVEY

# A prediction that costs more floors than this is a shape that no solver was made for.
MOST_FLOORS = 16


class Layer(NamedTuple):
    """The operands of the forward pass, whichever result is being computed."""

    x: Tensor
    w: Tensor
    transposed: bool


class _Surveys(threading.local):
    listen: Callable[[Site, Tensor], None] | None = None  # set while this thread surveys a model


surveys = _Surveys()


def allows_tf32(pytorch_allows: bool) -> bool:
    """NVIDIA's libraries obey this variable behind PyTorch's back."""
    return pytorch_allows and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"


def switches() -> tuple[bool, bool]:
    """Whether PyTorch's settings allow TF32, and whether they ask for determinism."""
    tf32 = allows_tf32(torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32")
    return tf32, torch._C._get_cudnn_deterministic() or torch._C._get_deterministic_algorithms()


def pytorch_layout(layer: Layer, options: Options) -> bool:
    """Whether PyTorch's own result would be channels last. Later `view` calls and Inductor rely on it."""
    (x, w, transposed), groups = layer, options.groups
    if x.dim() != w.dim() or x.dim() < 3:
        raise ValueError("x and w must have the same number of axes, at least three")
    if x.dim() == 3:  # PyTorch makes x contiguous, and gives both a height of one
        (k, c, taps), (k_stride, c_stride, step) = w.shape, w.stride()
        if suggests_channels_last((k, c, 1, taps), (k_stride, c_stride, taps * step, step)):
            raise ValueError("a one-dimensional filter is channels last")
        return False
    if not (suggests_channels_last(x.shape, x.stride()) or suggests_channels_last(w.shape, w.stride())):
        return False
    if x.is_cuda and groups == 1 and not transposed:  # cuDNN's, with no need to ask
        return True
    rank = x.dim() - 2
    sizes = (options.stride, options.padding, options.dilation, options.output_padding)
    stride, padding, dilation, output_padding = (
        [each] * rank if isinstance(each, int) else each for each in sizes
    )
    try:
        backend = torch._C._select_conv_backend(
            x, w, None, stride, padding, dilation, transposed, output_padding, groups, None
        )
    except RuntimeError as error:
        raise ValueError(str(error)) from None
    return torch._C._conv_determine_backend_memory_format(x, w, backend) != torch.contiguous_format


def refusal(problem: Problem, device: Device, settings: Settings) -> str | None:
    """Why a problem that is not forced stays with PyTorch, before anything is chosen for it."""
    if not device.is_gpu:
        return "PyTorch's CPU kernels are faster"
    may_predict = settings.find_mode != "fast" or records.ships_records_for(device)
    if not may_predict and not records.known(problem, device, settings).solutions:
        return f"untuned, and no records are shipped for {device.name}"
    return None


def objection(settings: Settings, solution: Solution) -> str | None:
    """Why PyTorch's kernel is likely to be faster than this solution."""
    problem, device = solution.problem, solution.device
    if solution.time_us:
        theirs_us = records.pytorch_time_us(problem, device, settings)
        if theirs_us and theirs_us < solution.time_us:
            return f"PyTorch measured {theirs_us:.1f} us against {solution.time_us:.1f}"
    elif not settings.only_solver:
        if solution.solver == "direct" and len(registry.applicable(problem, device, None)) == 1:
            return "untuned, and only the direct solver applies"
        if solution.cost_us > MOST_FLOORS * problem.floor_us(device):
            return "untuned, and the prediction is far from the floor"
    return None


@cache
def _warn_of_gpu(message: str) -> None:
    log.warning("convolutions stay with PyTorch: %s", message)


def route(
    function: Function,
    arrays: Arrays,
    options: Options,
    layer: Layer,
    level: int,
    settings: Settings,
    has_earned: bool,
) -> tuple[Binding, Site | None]:
    """How to compute one result. Only db-only raises: for a problem that has no record."""
    try:
        site = Site(function, arrays, options, pytorch_layout(layer, options))
    except (ValueError, TypeError) as error:  # PyTorch runs it, or raises its own error
        return declined(None, str(error)), None
    except (RuntimeError, ImportError, OSError) as error:
        _warn_of_gpu(str(error))
        return declined(None, str(error)), None
    if site.request.is_empty or site.problem.is_quantised:
        return Binding(None), None
    if level == SURVEY:
        if surveys.listen:
            surveys.listen(site, layer.w)
        return Binding(None, most_calls=0), None
    is_forced = level == FORCED
    if not is_forced and (reason := refusal(site.problem, site.device, settings)):
        if site.device.is_gpu:
            misses.note(site.problem, site.device, settings.db)
        return declined(site.problem, reason), site
    try:
        objects = no_objection if is_forced else partial(objection, settings)
        return bind(site, settings, has_earned, objects, waits=is_forced), site
    except NoSolverError as error:
        return declined(site.problem, str(error)), site
    except NotTunedError:
        if has_earned and settings.workspace_limit is not None:  # it has a record, and is short of memory
            return declined(site.problem, "its workspace does not fit in memory"), site
        if binding := db_only.stand_in(site, function, layer.w, layer.transposed, options, settings):
            return binding, site
        raise
    except (RuntimeError, ImportError, OSError) as error:  # a driver or a binding that is too old, say
        _warn_of_gpu(str(error))
        return declined(site.problem, str(error)), None
