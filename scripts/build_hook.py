"""Puts the C library into the wheel. Without a C compiler the wheel is pure, and calls go through Python."""

import runpy
import sysconfig
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PACKAGES = ("solvers/cuda/native", "tuner/torch/native")


class BuildHook(BuildHookInterface):
    def initialize(self, version, build_data):
        self.folder = tempfile.TemporaryDirectory()
        if version == "editable":  # a checkout builds it on first use, and again when its sources change
            return
        build = runpy.run_path(Path(self.root, PACKAGES[0], "build.py"))["build"]
        try:
            binaries = {name: build(Path(self.root, name), Path(self.folder.name)) for name in PACKAGES}
        except OSError as error:
            self.app.display_warning(f"convtune's C library is left out: {error}")
            return
        for package, binary in binaries.items():
            build_data["force_include"][str(binary)] = f"{package}/{binary.name}"
        build_data["pure_python"] = False
        # It uses nothing of Python's, so one wheel serves every Python release.
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_').replace('.', '_')}"

    def finalize(self, version, build_data, artifact_path):
        self.folder.cleanup()
