"""How eagerly convtune takes a convolution: the process's level, or a converted model's in its thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from tuner import settings
from tuner.memo import Memo
from tuner.runtime import torch_link

# At FORCED, convtune's solvers run wherever they can. A SURVEY lists calls, and PyTorch computes them.
OFF, ON, FORCED, SURVEY = range(4)
LEVEL_BITS = 2  # of a policy, whose other bits number the tuner.options: see policy.c


class _Thread(threading.local):
    level = OFF


thread = _Thread()
_process_level = OFF
_claims: Memo[int] = Memo(2**15)


def process_level() -> int:
    return _process_level


def set_process_level(new_level: int) -> None:
    global _process_level
    _process_level = new_level
    if library := torch_link.linked():
        library.process_level.value = new_level


def set_thread_level(new_level: int) -> None:
    if new_level != thread.level:
        thread.level = new_level
        if library := torch_link.linked():
            library.set_thread_level(new_level)


def level() -> int:
    return max(thread.level, _process_level)


@contextlib.contextmanager
def at_least(least: int) -> Iterator[None]:
    before = thread.level
    set_thread_level(max(before, least))
    try:
        yield
    finally:
        set_thread_level(before)


def level_of(module: nn.Module) -> int:
    """A converted module's own level."""
    hooks: Any = module._forward_pre_hooks.values()
    return max((getattr(hook, "convtune_level", OFF) for hook in hooks), default=OFF)


def policy(x: Tensor, w: Tensor, is_backward: bool) -> int:
    """What policy.c does, for where the C library is missing."""
    own, addresses = thread.level | settings.options_number.get() << LEVEL_BITS, (x.data_ptr(), w.data_ptr())
    if thread.level != SURVEY and is_backward:
        own = _claims.get(addresses, own)
    elif thread.level != SURVEY:
        _claims.remember(addresses, own)
    return max(own, own >> LEVEL_BITS << LEVEL_BITS | _process_level)
