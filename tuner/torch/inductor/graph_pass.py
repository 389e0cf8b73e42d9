"""The pass as Inductor sees it: its place in the config, its part of the cache key, and the op's lowering."""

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
        None if each is None else ir.ExternKernel.require_stride_order(each, order)
        for each in (x, w, residual)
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
        return settings.current().find_mode not in PREDICTING_MODES or records.ships_records_for(
            probe_device(device.index)
        )
    except (RuntimeError, ImportError, OSError):  # the first call says so
        return False


def _is_inference() -> bool:
    metadata = getattr(torch._guards.TracingContext.try_get(), "fw_metadata", None)
    if metadata is None or torch._C._current_graph_task_id() >= 0:
        return False
    return not any(each.requires_grad for each in metadata.output_info)


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].glob("**/*.py"))
    return hashlib.sha256(b"".join(each.read_bytes() for each in sources)).hexdigest()


class EpiloguePass(custom_graph_pass.CustomGraphPass):
    """Runs the user's own passes first, so that they see the graph that they were written for."""

    def __init__(self, earlier: Any) -> None:
        self.earlier = earlier
        self._passes = list(earlier) if isinstance(earlier, list | tuple) else [earlier] if earlier else []

    def __call__(self, graph: Any) -> None:
        is_inference = _is_inference()
        aware = getattr(custom_graph_pass, "CustomInferenceAwareGraphPass", ())
        for each in self._passes:
            each(graph, **({"is_inference": is_inference} if isinstance(each, aware) else {}))
        # Compiled C++ cannot call an op that is written in Python.
        if not is_inference or config.cpp_wrapper or V.aot_compilation is True:
            return
        convolutions = graph.find_nodes(op="call_function", target=torch.ops.aten.convolution.default)
        if devices := set(filter(_is_served, {each.meta["val"].device for each in convolutions})):
            rewrite.fuse_epilogues(graph, devices)

    def uuid(self) -> Any:
        """None, and so no caching, if a pass of the user's has no identity."""
        theirs = [each.uuid() if hasattr(each, "uuid") else None for each in self._passes]
        state = scope.process_level(), settings.current().find_mode
        return (tuner.__version__, _source_digest(), *state, *theirs) if all(theirs) else None


def add() -> None:
    if not isinstance(config.post_grad_custom_post_pass, EpiloguePass):
        config.post_grad_custom_post_pass = EpiloguePass(config.post_grad_custom_post_pass)


def remove() -> None:
    if isinstance(ours := config.post_grad_custom_post_pass, EpiloguePass):
        config.post_grad_custom_post_pass = ours.earlier
