"""Time whole fp16 networks, converted and not, and write rows that `convtune compare` judges.

Usage: python scripts/benchmark_models.py [--compile resnet50] > models.jsonl

Both sides are replayed from CUDA graphs in turn, and for inference both have batch norm folded.
A training step is the forward pass, the backward pass and an SGD update. A row is correct if its outputs,
and its gradients, are at most twice as far from fp32 PyTorch's as fp16 PyTorch's are.
"""

import argparse
import copy
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch
from torch import Tensor, nn
from torch.fx.experimental.optimization import fuse as fold_batch_norm

import tuner
from scripts import networks
from scripts.networks import Mode
from tuner.sweep.local import callers_ordinal, device_at

ROUNDS = 5
ROUND_S = 0.02
ERROR_FACTOR = 2
ON_GPU = networks.DEVICE == "cuda"
Step = Callable[[], object]


def synchronize() -> None:
    if ON_GPU:
        torch.cuda.synchronize()


def results(model: nn.Module, x: Tensor, training: bool) -> list[Tensor]:
    """The outputs, and when training, the parameters' gradients."""
    with torch.set_grad_enabled(training):
        y = model(x)
        if not training:
            return [y]
        labels = torch.arange(len(y), device=y.device) % y.shape[1]
        loss = nn.functional.cross_entropy(y.float(), labels)
    return [y.detach(), *torch.autograd.grad(loss, list(model.parameters()))]


def step_of(model: nn.Module, x: Tensor, training: bool) -> Step:
    def step() -> None:
        _, *gradients = results(model, x, training)
        if gradients:
            with torch.no_grad():
                torch._foreach_add_(list(model.parameters()), gradients, alpha=-1e-6)

    return step


def errors(found: Sequence[Tensor], exact: Sequence[Tensor]) -> list[float]:
    """Relative L2 distances: of the outputs, and of all gradients as one vector."""
    squares = [
        torch.stack([(a.double() - b).square().sum(), b.double().square().sum()])
        for a, b in zip(found, exact, strict=True)
    ]
    groups = [torch.stack(group).sum(0) for group in (squares[:1], squares[1:]) if group]
    return [float((distance / size).sqrt()) for distance, size in groups]


def graphed(step: Step) -> Step:
    if not ON_GPU:
        return step
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    synchronize()
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return graph.replay


def times_us(steps: Sequence[Step]) -> list[list[float]]:
    """Each step's time in every round. The steps take turns."""

    def time_us(step: Step, repeats: int) -> float:
        synchronize()
        start_s = time.perf_counter()
        for _ in range(repeats):
            step()
        synchronize()
        return (time.perf_counter() - start_s) * 1e6 / repeats

    repeats = [max(1, round(ROUND_S * 1e6 / min(time_us(step, 1), time_us(step, 1)))) for step in steps]
    rounds = [list(map(time_us, steps, repeats)) for _ in range(ROUNDS)]
    return [list(column) for column in zip(*rounds, strict=True)]


def compare(
    ours: nn.Module, theirs: nn.Module, x: Tensor, mode: Mode, exact: Sequence[Tensor]
) -> dict[str, Any]:
    our_errors, their_errors = (errors(results(model, x, mode.training), exact) for model in (ours, theirs))
    steps = [step_of(model, x, mode.training) for model in (ours, theirs)]
    eager_us, torch_eager_us = map(statistics.median, times_us(steps))
    our_times_us, their_times_us = times_us(list(map(graphed, steps)))
    time_us = statistics.median(our_times_us)
    return {
        "time_us": time_us,
        "correct": all(a <= ERROR_FACTOR * b for a, b in zip(our_errors, their_errors, strict=True)),
        "noise": max(abs(each / time_us - 1) for each in our_times_us),
        "images_per_s": mode.batch * 1e6 / time_us,
        "torch_us": statistics.median(their_times_us),
        "eager_us": eager_us,
        "torch_eager_us": torch_eager_us,
        "errors": our_errors,
        "torch_errors": their_errors,
    }


def rows(name: str, arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    torch.backends.cudnn.benchmark = False
    model = networks.build(name)
    for mode_name in arguments.modes:
        mode = networks.MODES[mode_name]
        x = networks.images(mode.batch)
        torch.backends.cudnn.benchmark = False
        exact = results(copy.deepcopy(model).train(mode.training), x, mode.training)
        peer = model if mode.training else fold_batch_norm(model.eval())
        torch.backends.cudnn.benchmark = True
        for layout in arguments.layouts:
            for compiled in (False, True) if name in arguments.compile else (False,):
                ours, half_x = networks.in_fp16(model, x, mode, layout)
                theirs, _ = networks.in_fp16(peer, x, mode, layout)
                sides: list[Any] = [tuner.torch.convert(ours, fuse=True, force=not ON_GPU), theirs]
                if compiled:
                    torch.compiler.reset()
                    sides = [torch.compile(side, dynamic=False) for side in sides]
                row_name = f"{name}-{layout}-{mode_name}" + "-compiled" * compiled
                yield {"name": row_name, **compare(sides[0], sides[1], half_x, mode, exact)}


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    networks.add_arguments(parser)
    parser.add_argument(
        "--compile", nargs="+", default=[], metavar="NETWORK", help="add torch.compile's rows"
    )
    arguments, passed = parser.parse_args(words), True
    torch.backends.cudnn.allow_tf32 = False
    for name in arguments.networks:
        for row in rows(name, arguments):
            print(json.dumps(row | {"device": device_at(callers_ordinal()).name}), flush=True)
            verdict = "correct" if row["correct"] else "WRONG"
            graph, eager = row["torch_us"] / row["time_us"], row["torch_eager_us"] / row["eager_us"]
            print(f"{row['name']}: {graph:.2f}x, eager {eager:.2f}x, {verdict}", file=sys.stderr)
            passed &= row["correct"]
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
