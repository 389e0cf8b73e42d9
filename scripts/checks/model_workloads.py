"""Whether real models' ONNX exports and profiler traces give the problems that the models themselves run.

Usage: python scripts/checks/model_workloads.py [--keep FOLDER] [MODEL...]

It needs torchvision, timm, onnx and onnxscript, and no GPU. Models have random weights and small inputs.
What a model runs is noted as PyTorch dispatches it, by code that shares nothing with the readers.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from tuner import Problem
from tuner.workloads import read_workload

MODELS = """
resnet18 resnext50_32x4d shufflenet_v2_x0_5 mobilenet_v2 mobilenet_v3_small squeezenet1_1 googlenet
efficientnet_b0 regnet_y_400mf lraspp_mobilenet_v3_large timm/tf_efficientnet_lite0 timm/tf_mixnet_s
timm/ghostnet_050 timm/convnext_atto timm/mobilevit_xxs timm/edgenext_xx_small timm/res2net50_48w_2s
timm/resnest14d timm/pvt_v2_b0 timm/poolformer_s12
""".split()  # noqa: SIM905
SHAPE = (2, 3, 64, 96)
OTHER_SHAPE = (3, 3, 128, 64)  # what the export with open sizes is traced at
FIXES_SIZES = (
    "timm/mobilevit_xxs",
)  # it computes sizes in Python, so an export only holds at the traced ones


class Witness(TorchDispatchMode):
    """Counts the keys of the convolutions that run, none of which is transposed."""

    def __init__(self) -> None:
        super().__init__()
        self.keys: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        result = operator(*arguments, **named or {})
        if operator == torch.ops.aten.convolution.default:
            self._note("fwd", *arguments)
        elif operator == torch.ops.aten.convolution_backward.default:
            for direction, gradient in zip(("bwd-data", "bwd-weights"), result, strict=False):
                if gradient is not None:
                    self._note(direction, *arguments[1:3], None, *arguments[4:10])
        return result

    def _note(self, direction: str, x: torch.Tensor, w: torch.Tensor, bias: Any, *geometry: Any) -> None:
        stride, pad, dilation, _transposed, _output_pad, groups = geometry
        problem = Problem(
            direction=direction,
            channels_last=torch.channels_last in map(torch._prims_common.suggest_memory_format, (x, w)),
            n=len(x),
            c=x.shape[1],
            k=len(w),
            groups=groups,
            input=x.shape[2:],
            filter=w.shape[2:],
            pad=pad,
            stride=stride,
            dilation=dilation,
            bias=bias is not None,
        )
        self.keys[problem.key] += 1


def build(name: str) -> nn.Module:
    if name.startswith("timm/"):
        import timm

        return timm.create_model(name.removeprefix("timm/")).eval()
    import torchvision

    options = {"weights_backbone": None} if name.startswith("lraspp") else {}
    return torchvision.models.get_model(name, **options).eval()


def write_files(name: str, folder: Path) -> None:
    model, x, inference, training = build(name), torch.randn(SHAPE), Witness(), Witness()
    with inference, torch.no_grad():
        model(x)
    with contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(model, (x,), folder / "torchscript.onnx", input_names=["x"], dynamo=False)
        torch.onnx.export(model, (x,), folder / "dynamo.onnx", input_names=["x"], dynamo=True)
        torch.onnx.export(
            model,
            (x if name in FIXES_SIZES else torch.randn(OTHER_SHAPE),),
            folder / "open.onnx",
            input_names=["x"],
            dynamic_axes={"x": {0: "n", 2: "h", 3: "w"}},
            dynamo=False,
        )

    def step() -> None:
        y = model(x)
        (y["out"] if isinstance(y, dict) else y).sum().backward()

    model.to(memory_format=torch.channels_last)
    with training:
        step()
    with torch.profiler.profile(record_shapes=True) as profile:
        step()
    profile.export_chrome_trace(str(folder / "trace.json"))
    (folder / "keys.json").write_text(json.dumps([inference.keys, training.keys]))


def as_exported(keys: Counter[str], pad_may_move: bool) -> Counter[str]:
    """ONNX is always channels first, and the exporters fold batch norms into biases.

    The dynamo exporter also folds a Pad into its Conv, so there the padded input is what must agree.
    """
    plain: Counter[str] = Counter()
    for key, count in keys.items():
        problem = replace(Problem.from_key(key), bias=False, channels_last=False)
        if pad_may_move:
            axes = zip(problem.output, problem.stride, problem.filter, problem.dilation, strict=True)
            covered = tuple((o - 1) * s + (f - 1) * d + 1 for o, s, f, d in axes)
            problem = replace(problem, input=covered, pad=(0, 0, 0))
        plain[problem.key] += count
    return plain


def check(name: str, folder: Path) -> bool:
    inference, training = map(Counter, json.loads((folder / "keys.json").read_text()))
    passed = True
    for file in ("torchscript.onnx", "dynamo.onnx", "open.onnx", "trace.json"):
        is_onnx = file.endswith(".onnx")
        workload = read_workload([str(folder / file)], shapes={"x": SHAPE} if file == "open.onnx" else None)
        convolutions = {
            problem.key: count for problem, count in workload.counted if problem.operation == "conv"
        }
        found, wanted = Counter(convolutions), training
        if is_onnx:
            found, wanted = (as_exported(each, file == "dynamo.onnx") for each in (found, inference))
        faults = {"missing": list(wanted - found), "extra": list(found - wanted), "errors": workload.errors}
        shown = {kind: each[:3] for kind, each in faults.items() if each}
        print(json.dumps({"model": name, "file": file, "calls": wanted.total(), **shown}), flush=True)
        passed &= bool(wanted) and not shown
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=MODELS, help="torchvision's names, or timm/NAME")
    parser.add_argument("--keep", type=Path, help="keep the files here, and use those that already are")
    arguments, passed = parser.parse_args(), True
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.models:
            folder = (arguments.keep or Path(scratch)) / name
            if not (folder / "keys.json").exists():
                folder.mkdir(parents=True, exist_ok=True)
                write_files(name, folder)
            passed &= check(name, folder)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
