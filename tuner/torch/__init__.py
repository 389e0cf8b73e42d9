"""convtune for PyTorch models."""

from typing import Any, TypeVar

from torch import nn

from solvers.problem import Problem
from tuner.torch import fusion, layers, survey
from tuner.torch.survey import Placement

__all__ = ["Placement", "convert", "placements", "problems"]

Model = TypeVar("Model", bound=nn.Module)


def _check(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def convert(model: Model, *, fuse: bool = False, force: bool = False) -> Model:
    """Make the model's convolution layers use convtune, in place, and return it.

    `fuse` also folds batch norm in eval mode, and fuses residuals and activations.
    `force` uses convtune's kernels wherever they can run, even where PyTorch's are likely to be faster.
    """
    _check(model)
    layers.convert_layers(model, force)
    if fuse:
        fusion.fuse_modules(model)
    return model


def problems(model: nn.Module, /, *inputs: Any, fuse: bool = False, **named_inputs: Any) -> list[Problem]:
    """The distinct problems that the converted model would look up for these inputs, here and now.

    Call it under the same autocast and gradient mode. A model in training mode adds its backward pass.
    The model is left as it was, converted or not. `fuse` asks about one that is not fused yet.
    """
    _check(model)
    return list(
        dict.fromkeys(site.request.problem for _, site, _ in survey.calls(model, inputs, named_inputs, fuse))
    )


def placements(model: nn.Module, /, *inputs: Any, fuse: bool = False, **named_inputs: Any) -> list[Placement]:
    """What would run each problem of each layer, and why. The arguments are those of `problems`."""
    _check(model)
    names: dict[nn.Module | None, str] = {module: name for name, module in model.named_modules()}
    calls = survey.calls(model, inputs, named_inputs, fuse)
    return list(
        dict.fromkeys(survey.placement(names.get(layer, ""), site, force) for layer, site, force in calls)
    )
