"""The Python that may run as it is during a recording, since it cannot get past a stand-in."""

import dis
import functools
import itertools
import math
import operator
import types
from typing import Any

import torch

from tuner.torch.fusion.graph import CONTAINERS
from tuner.torch.fusion.guards import CONSTANT_TYPES

# The code gets these as they are. They act only on their arguments, which are stand-ins or its own.
HARMLESS_TYPES = {
    *CONTAINERS,
    *CONSTANT_TYPES,
    *(set, frozenset, slice, enumerate, zip, map, filter, reversed),
    *(itertools.chain, itertools.islice, itertools.repeat),
}
HARMLESS_FUNCTIONS = (
    *(abs, all, any, divmod, getattr, hasattr, iter, len, max, min, next, pow, round, sorted, sum),
    *(operator.index, operator.add, operator.mul, operator.getitem, functools.reduce),
    *filter(callable, vars(math).values()),
)


def is_setting_getter(function: Any) -> bool:
    """Such as `torch.is_grad_enabled`. The guard calls it again."""
    name = function.__name__
    is_getter = name.startswith(("_get_", "is_", "_is_", "get_default_", "get_autocast_"))
    return is_getter and getattr(torch._C, name, None) is function


@functools.lru_cache(maxsize=4096)
def inspect_code(code: types.CodeType, shared: tuple[str, ...]) -> tuple[str, bool]:
    """Why the code cannot be recorded, if so, and whether it compares objects by identity.

    These instructions are all that can get past a stand-in. `shared` names the variables of its closure.
    """
    instructions, compares = list(dis.get_instructions(code)), False
    for before, each, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        stores = each.opname.startswith(("STORE_", "DELETE_"))
        if stores and (
            each.opname.endswith("_GLOBAL") or (each.opname.endswith("_DEREF") and each.argval in shared)
        ):
            return f"{code.co_qualname} sets the variable {each.argval}", False
        if each.opname == "PUSH_EXC_INFO" and after.opname != "WITH_EXCEPT_START":
            return f"{code.co_qualname} has a try block", False
        if each.opname in ("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"):  # they see the stand-in's type
            return f"{code.co_qualname} matches a pattern", False
        compares |= each.opname == "IS_OP" and before.opname != "LOAD_CONST"
    inner = [inspect_code(each, shared) for each in code.co_consts if isinstance(each, types.CodeType)]
    return next((reason for reason, _ in inner if reason), ""), compares or any(each for _, each in inner)
