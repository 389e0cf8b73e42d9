"""Whether nodes may be moved, and values be kept for later, given what else writes to their memory."""

from collections.abc import Sequence
from typing import Any

from torch import fx

from tuner.torch.fusion.graph import returned_memory, value_of
from tuner.torch.fusion.operators import CONVOLUTIONS, call_of


def position_of(members: Sequence[fx.Node]) -> fx.Node:
    """The node after which they run: as early as can be, so that the input is freed as in PyTorch."""
    return max([members[0], *(n for member in members for n in member.all_input_nodes if n not in members)])


def _memory_read(node: fx.Node, ignored: Sequence[fx.Node]) -> set[Any]:
    operands = [operand for operand in node.all_input_nodes if operand not in ignored]
    return {place for operand in operands for place in operand.meta.get("memory", ())}


def is_written_after(start: fx.Node, operand: fx.Node) -> bool:
    return any(
        start < node and operand.meta["memory"] & node.meta.get("writes", set()) for node in start.graph.nodes
    )


def may_change(head: fx.Node, operand: fx.Node) -> bool:
    """Whether the model or its caller is free to change the operand before the backward pass."""
    is_saved_anyway = any(
        call_of(user)[0] in CONVOLUTIONS
        and user.meta["needs_gradient"]
        and value_of(user).dtype is value_of(operand).dtype
        for user in operand.users
    )
    is_seen = operand.meta["memory"] & {None, *returned_memory(head.graph)}
    return is_written_after(head, operand) or bool(is_seen and not is_saved_anyway)


def is_disturbed(members: Sequence[fx.Node]) -> bool:
    """Whether running the members together would move one past another use of memory that either writes."""
    position = position_of(members)
    for member in members:
        read, written = _memory_read(member, members), member.meta.get("writes", set())
        node, last = sorted((member, position))
        while node is not last:
            node = node.next
            clashes = read & node.meta.get("writes", set()) or (written and written & _memory_read(node, ()))
            if clashes and node not in members:
                return True
    return False
