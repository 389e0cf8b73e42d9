"""The worked example of docs/quantisation.md, at a small size."""

import re
import subprocess
import sys

import pytest


def test_the_block_keeps_its_error_small(pytestconfig):
    pytest.importorskip("torch")
    code = "import runpy; runpy.run_path('examples/quantised-block/quantised_block.py', run_name='__main__')"
    command = [sys.executable, "-c", code, "--channels", "16", "--size", "12", "--find-mode", "fast"]
    report = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    errors_percent = {name: float(error) for name, error in re.findall(r"(\w+) +error ([\d.]+)%", report)}
    assert 0 < errors_percent["bfloat16"] < 0.5 < errors_percent["int8"] < errors_percent["float8_e4m3fn"] < 6
