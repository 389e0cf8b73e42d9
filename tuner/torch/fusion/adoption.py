"""Fuses every model in the process, as it is first called."""

import sys
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from tuner.torch import layers, scope
from tuner.torch.fusion import entry


class _Adopter:
    """The default of every module's slot. It fills the instance's own, which hides it from then on."""

    def __get__(self, module: Any, owner: Any = None) -> Any:
        if is_dynamo_compiling() or module is None:
            return None
        is_called = sys._getframe(1).f_code.co_name == "_wrapped_call_impl"
        if (
            not is_called
            or scope.process_level() == scope.OFF
            or entry.compiler() is not None
            or entry.must_run_own_code()
        ):
            return None
        # A recording is wasted on what is made for one call: `DataParallel`'s replica, or a model's slice.
        if vars(module).get("_is_replica"):
            return None
        if id(module) not in entry.seen:
            members = layers.members(module)
            is_new_wrapper = any(number in entry.seen for number in members)
            entry.seen.update(members)
            if is_new_wrapper:
                return None
        return vars(module).setdefault(
            entry.SLOT, entry.Recordings(module) if entry.can_fuse(module) else None
        )


def fuse_every_model() -> None:
    setattr(nn.Module, entry.SLOT, _Adopter())


def stop_fusing_every_model() -> None:
    """Converted models stay fused."""
    setattr(nn.Module, entry.SLOT, None)
    for module in list(entry.seen.values()):
        if not vars(module).get(entry.SLOT) and not entry.is_converted(module):
            vars(module).pop(entry.SLOT, None)
    entry.seen.clear()


layers.never_compile_alone(_Adopter.__get__, nor_its_calls=True)
