"""Runs when hatchling builds the wheel."""

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class BuildHook(BuildHookInterface):
    pass
