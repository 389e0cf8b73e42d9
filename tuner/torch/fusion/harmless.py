"""The Python that may run as it is during a recording, since it cannot get past a stand-in."""

import dis
import functools
import inspect
import itertools
import math
import operator
import types
from typing import Any, NamedTuple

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


class Inspected(NamedTuple):
    refusal: str = ""  # why the code cannot be recorded
    compares_identities: bool = False
    catches: bool = False  # it can go on after an exception
    has_try: bool = False


@functools.lru_cache(maxsize=4096)
def inspect_code(code: types.CodeType, shared: tuple[str, ...]) -> Inspected:
    """These instructions are all that can get past a stand-in. `shared` names its closure's variables."""
    instructions, compares, catches, has_try = list(dis.get_instructions(code)), False, 0, False
    for before, this, after in zip(instructions, instructions[1:], instructions[2:], strict=False):
        is_shared = this.opname.endswith("_GLOBAL") or (
            this.opname.endswith("_DEREF") and this.argval in shared
        )
        if this.opname.startswith(("STORE_", "DELETE_")) and is_shared:
            return Inspected(f"{code.co_qualname} sets the variable {this.argval}")
        if this.opname in ("MATCH_CLASS", "MATCH_SEQUENCE", "MATCH_MAPPING"):  # they see the stand-in's type
            return Inspected(f"{code.co_qualname} matches a pattern")
        compares |= this.opname == "IS_OP" and before.opname != "LOAD_CONST"
        has_try |= this.opname == "PUSH_EXC_INFO" and after.opname != "WITH_EXCEPT_START"
        # A handler ends so. A `with` block has such an end too, and one after COPY only raises again.
        catches += (this.opname == "POP_EXCEPT" and before.opname != "COPY") - (
            this.opname == "WITH_EXCEPT_START"
        )
    if has_try and code.co_flags & inspect.CO_GENERATOR:
        return Inspected(f"the generator {code.co_qualname} has a try block")
    for inner in [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]:
        found = inspect_code(inner, shared)
        if found.refusal or found.has_try:
            return Inspected(found.refusal or f"the local function {inner.co_qualname} has a try block")
        compares |= found.compares_identities
    return Inspected("", compares, catches > 0, has_try)
