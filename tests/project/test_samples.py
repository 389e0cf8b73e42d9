"""Runs the commands and code of the README and the docs.

A page's `sh` and `python` blocks run in order in one empty folder. Its Python shares one namespace,
and its shell blocks keep what they export.
A word after the language says what else a block needs: `python gpu` blocks run where there is one.
`sh gpu` (long sweeps), `setup` (installing) and `cluster` blocks are only checked for syntax.
"""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*) ?(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
# On a busy CPU, whether a sample's second benchmark comes out slower is chance.
PROGRAM = """#!/bin/sh
[ "$1" = compare ] && set -- "$@" --threshold 99
exec "{python}" {arguments} "$@"
"""
RUNNER = """
import json, subprocess, sys
namespace = {"__name__": "__main__"}
for place, language, code in json.loads(sys.argv[1]):
    print("running", place, file=sys.stderr, flush=True)
    if language == "sh":
        script = f"source ./exports; {code}export -p > exports"
        subprocess.run(["bash", "-euo", "pipefail", "-c", script], check=True)
    else:
        exec(compile(code, place, "exec"), namespace)
"""


def blocks(page, *needs):
    text = page.read_text()
    return [
        (f"{page.name}:{text.count(chr(10), 0, match.start()) + 1}", match[1], match[3])
        for match in BLOCK.finditer(text)
        if match[1] in ("sh", "python") and match[2] in needs
    ]


def run(samples, folder):
    for word, module in (("torch", "torch"), ("convtune report", "matplotlib")):
        if any(word in code for *_, code in samples):
            pytest.importorskip(module)
    (folder / "exports").touch()
    programs = folder / "bin"
    programs.mkdir()
    for name, arguments in (("convtune", "-P -m tuner"), ("python", "")):
        (programs / name).write_text(PROGRAM.format(python=sys.executable, arguments=arguments))
        (programs / name).chmod(0o755)
    packages = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}", "PYTHONPATH": packages}
    command = [sys.executable, "-c", RUNNER, json.dumps(samples)]
    subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, check=True, timeout=300)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "")], ids=lambda page: page.name)
def test_samples_run_without_a_gpu(page, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(blocks(page, ""), tmp_path)


@pytest.mark.gpu
def test_the_cupy_example(tmp_path):
    pytest.importorskip("cupy")
    run([("cupy_layer.py", "python", (ROOT / "examples" / "cupy_layer.py").read_text())], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_escapes_by_its_label_and_all_parse(page):
    for language, need, _ in BLOCK.findall(page.read_text()):
        assert language in ("sh", "python", "text", "json", "sql", "toml", "cuda", "cpp", "yaml", "csv")
        assert need in ("", "gpu", "setup", "cluster")
    for place, language, code in blocks(page, "gpu", "setup", "cluster"):
        if language == "sh":
            subprocess.run(["bash", "-n", "-c", code], check=True)
        else:
            compile(code, place, "exec")


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_leads_to_every_page():
    assert [
        page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()
    ] == []


def test_the_tables_of_figures_are_those_of_the_kept_results():
    figures = runpy.run_path(str(ROOT / "scripts" / "benchmarks" / "figures.py"))
    page = figures["PAGE"].read_text()
    assert figures["with_tables"](page) == page
