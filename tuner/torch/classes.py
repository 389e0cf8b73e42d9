"""Opens models that earlier releases saved whole. Those gave converted and fused modules classes of their
own, and their pickles call `_new` with a marker and the module's real class."""

from typing import Any

from tuner.torch import fusion, layers, scope


def _new(marker: Any, original: type) -> Any:
    def set_state(module: Any, state: dict[str, Any]) -> None:
        module.__class__ = original
        is_forced = state.pop("convtune_force", False)
        module.__setstate__(state)
        if marker is layers._converted_class:
            layers.convert(module, scope.FORCED if is_forced else scope.ON)
        else:
            fusion.fuse(module)

    return object.__new__(type(original.__name__, (original,), {"__setstate__": set_state}))
