"""How eagerly convtune takes a convolution: the process's level, or a converted model's in its thread."""

import contextlib
import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

from torch import Tensor, nn

from tuner import settings
from tuner.memo import Memo
from tuner.runtime.libraries import library_of
from tuner.torch import native

# At FORCED, convtune's solvers run wherever they can. A SURVEY lists calls, and PyTorch computes them.
OFF, ON, FORCED, SURVEY = range(4)
LEVEL_BITS = 2  # of a policy, whose other bits number the tuner.options: see policy.c


class _Thread(threading.local):
    level, is_paused = OFF, False
    listener: Any = None  # is given each call and its filter, while this thread surveys a model
    outermost: Any = None  # a weak reference to the `_Outermost` of the converted module that is running

    def __init__(self) -> None:
        self.entered: dict[int, int] = {}  # for each running converted module's id, the level before it


thread = _Thread()
_TENSORS: Any = library_of(Tensor)
_process_level = OFF
_forward_policies: Memo[int] = Memo(2**15)


def process_level() -> int:
    return _process_level


def set_process_level(new_level: int) -> None:
    global _process_level
    _process_level = new_level
    if library := native.linked():
        library.set_process_level(new_level)


def set_thread_level(new_level: int) -> None:
    if new_level != thread.level:
        library = native.linked()  # first, so that Ctrl-C cannot come between the two copies of the level
        thread.level = new_level
        if library:
            library.set_thread_level(new_level)


def level() -> int:
    return max(thread.level, _process_level)


@contextlib.contextmanager
def at_least(least: int) -> Iterator[None]:
    before = thread.level
    try:
        set_thread_level(max(before, least))
        yield
    finally:
        try:
            set_thread_level(before)
        except BaseException:  # Ctrl-C, just as that call began
            set_thread_level(before)
            raise


class _Outermost:
    """Lives in the frame of the call. PyTorch runs no hook on Ctrl-C, but the frame ends all the same."""

    def __init__(self, module_id: int, frame: FrameType) -> None:
        self.module_id, self.frame_id = module_id, id(frame)
        frame.f_locals["convtune"] = self


def enter(module_id: int, new_level: int, frame: FrameType) -> None:
    """A converted module starts to run in this frame."""
    if module_id in thread.entered:
        leave_if_interrupted()
    if not thread.entered:

        def leave_at_last(reference: Any) -> None:
            if reference is thread.outermost:
                leave(module_id)

        thread.outermost = weakref.ref(_Outermost(module_id, frame), leave_at_last)
    thread.entered.setdefault(module_id, thread.level)
    set_thread_level(new_level)


def leave(module_id: int) -> None:
    """Tools that move hooks between modules may unbalance them, so this also leaves all that is inside."""
    entered = thread.entered
    if module_id in entered:
        set_thread_level(entered[module_id])  # first, so that after Ctrl-C it is still to be left
    while module_id in entered:
        entered.popitem()
    if not entered:
        thread.outermost = None  # so its callback is not run, in which Python would swallow a Ctrl-C


def leave_if_interrupted() -> bool:
    """A traceback keeps the frame of an interrupted call, and a notebook keeps the traceback."""
    outermost = thread.entered and thread.outermost()
    if not outermost or any(id(f) == outermost.frame_id for f, _ in traceback.walk_stack(sys._getframe())):
        return False
    leave(outermost.module_id)
    return True


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """PyTorch's kernels run in this thread, and nothing is listed or counted."""
    before, pause = thread.is_paused, library.pause if (library := native.linked()) else bool
    try:
        thread.is_paused = True
        pause(True)
        yield
    finally:
        thread.is_paused = before
        pause(before)


def level_of(module: nn.Module) -> int:
    """A converted module's own level."""
    hooks: Any = module._forward_pre_hooks.values()
    return max((getattr(hook, "convtune_level", OFF) for hook in hooks), default=OFF)


def split(policy: int) -> tuple[int, int]:
    """Its level, and the number of its `tuner.options`."""
    return policy % 2**LEVEL_BITS, policy >> LEVEL_BITS


def policy(x: Tensor, w: Tensor, is_backward: bool) -> int:
    """What policy.c does, for where the C library is missing."""
    if thread.is_paused:
        return OFF
    own, addresses = (
        thread.level | settings.options_number.get() << LEVEL_BITS,
        (_TENSORS.address(x), _TENSORS.address(w)),
    )
    if thread.level != SURVEY and is_backward:
        own = _forward_policies.get(addresses, own)
    elif thread.level != SURVEY:
        _forward_policies.remember(addresses, own)
    return max(own, own >> LEVEL_BITS << LEVEL_BITS | _process_level)
