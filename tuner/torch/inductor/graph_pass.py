"""The passes as Inductor sees them: their settings, their part of the cache key, and the op's lowering."""

import hashlib
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch._inductor import config, custom_graph_pass, ir, lowering
from torch._inductor.virtualized import V

import tuner
from solvers.cuda.driver import probe_device
from tuner import settings
from tuner.select import records
from tuner.select.decide import PREDICTING_MODES
from tuner.torch import scope
from tuner.torch.inductor import rewrite
from tuner.torch.inductor.operator import FUSED_CONVOLUTION, run

# Not in operator.py, since registering this looks into every module, which would load the lazy ones.
torch.library.register_fake(FUSED_CONVOLUTION, partial(run, is_fake=True))


@lowering.register_lowering(FUSED_CONVOLUTION, type_promotion_kind=None)
def _lower(x: Any, w: Any, bias: Any, residual: Any, description: str) -> Any:
    """Asks for the layouts that Inductor would give its own convolution, which their producers then write."""
    rank = len(x.get_size())
    eager_layout = torch._prims_common.suggest_memory_format(V.graph.current_node.meta["val"])
    channels_last = eager_layout != torch.contiguous_format or (V.graph.layout_opt and rank == 4)
    order = [rank - 1, 0, *range(rank - 2, 0, -1)] if channels_last else list(reversed(range(rank)))
    x, w, residual = (
        None if operand is None else ir.ExternKernel.require_stride_order(operand, order)
        for operand in (x, w, residual)
    )
    return lowering.fallback_handler(FUSED_CONVOLUTION, add_to_fallback_set=False)(
        x, w, bias, residual, description
    )


def _is_served(device: torch.device) -> bool:
    """Where PyTorch's kernels would run, its separate epilogue ops would be slower than Inductor's one."""
    level = scope.process_level()
    if device.type != "cuda" or level != scope.ON:
        return device.type in ("cuda", "cpu") and level == scope.FORCED
    try:
        is_tuned_here = settings.current().find_mode not in PREDICTING_MODES
        return is_tuned_here or records.ships_records_for(probe_device(device.index))
    except (RuntimeError, ImportError, OSError):  # the first call says so
        return False


def _is_inference() -> bool:
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if metadata is None or torch._C._current_graph_task_id() >= 0:
        return False
    return not any(output.requires_grad for output in metadata.output_info)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].glob("**/*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _is_for_another_process() -> bool:
    """Code that is saved whole may be loaded where convtune is missing, and C++ cannot call our op at all."""
    is_precompiled = torch._functorch.config.bundled_autograd_cache or config.triton.autotune_at_compile_time
    return bool(is_precompiled or config.cpp_wrapper or V.aot_compilation is True)


class _Pass(custom_graph_pass.CustomGraphPass):
    """Runs the user's own passes first, so that they see the graph that they were written for."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier
        self._passes = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def uuid(self) -> Any:
        """None, and so no caching, if a pass of the user's has no identity."""
        theirs = [other.uuid() if hasattr(other, "uuid") else None for other in self._passes]
        state = scope.process_level(), settings.current().find_mode, _is_for_another_process()
        return (tuner.__version__, _source_digest(), *state, *theirs) if all(theirs) else None


class UpsamplingPass(_Pass):
    def __call__(self, graph: Any) -> None:
        for other in self._passes:
            other(graph)
        if not _is_for_another_process():
            rewrite.fold_upsampling(graph, _is_served)


class EpiloguePass(_Pass):
    def __call__(self, graph: Any) -> None:
        is_inference = _is_inference()
        aware = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())
        for other in self._passes:
            other(graph, **({"is_inference": is_inference} if isinstance(other, aware) else {}))
        if is_inference and not _is_for_another_process():
            rewrite.fuse_epilogues(graph, cache(_is_served))


_PASSES = {"pre_grad_custom_pass": UpsamplingPass, "post_grad_custom_post_pass": EpiloguePass}


def add() -> None:
    for setting, kind in _PASSES.items():
        if not isinstance(earlier := getattr(config, setting), kind):
            setattr(config, setting, kind(earlier))


def remove() -> None:
    for setting, kind in _PASSES.items():
        if isinstance(ours := getattr(config, setting), kind):
            setattr(config, setting, ours.earlier)
