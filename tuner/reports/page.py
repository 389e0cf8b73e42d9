"""The report as one HTML page, with no script and nothing to fetch."""

import statistics
from collections.abc import Iterable, Iterator
from html import escape
from pathlib import Path

from tuner.reports import plots
from tuner.reports.digest import Digest, Layer
from tuner.reports.rows import rate_text
from tuner.reports.tables import figure, html_element

_HEAD = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>convtune report</title>"""


def _figures(digest: Digest) -> Iterator[tuple[str, str]]:
    yield f"{len(digest.layers):,}", "layers"
    for baseline in digest.baselines:
        speedups = [layer.speedups[baseline] for layer in digest.layers if baseline in layer.speedups]
        geomean = statistics.geometric_mean(speedups)
        yield f"{geomean:.2f}x", f"geomean over {baseline} (worst {min(speedups):.2f}x)"
    if digest.trials:
        yield f"{digest.trials:,}", f"trials, {digest.rejected.total():,} rejected"
    yield f"{len(digest.unserved):,}", "without a result"


def _layer_table(digest: Digest) -> str:
    baselines = digest.baselines

    def cells(layer: Layer) -> dict[str, object]:
        rate = layer.problem and rate_text(layer.problem, layer.time_us)
        gains = {f"over {name}": figure(layer.speedups.get(name), "{:.2f}x") for name in baselines}
        timed = {"time (µs)": figure(layer.time_us), "rate": rate}
        return {"layer": layer.name, "solver": layer.solver, **timed, **gains}

    layers = sorted(digest.layers, key=lambda layer: [-layer.speedups.get(name, 0) for name in baselines])
    return html_element(list(map(cells, layers)))


def _failures(digest: Digest) -> Iterator[str]:
    yield "<h3>What failed, and why</h3>"
    if not digest.unserved and not digest.rejected:
        yield "<p>Nothing.</p>"
    if digest.unserved:
        yield html_element([{"without a result": name, "why": why} for name, why in digest.unserved])
    if digest.rejected:
        counts = digest.rejected.most_common()
        yield html_element(
            [{"solver": name, "outcome": why, "rejected": count} for (name, why), count in counts]
        )
        yield f"<p>{len(digest.rejected_examples):,} of these {digest.rejected.total():,}:</p>"
        yield html_element(digest.rejected_examples)


def _section(digest: Digest) -> Iterator[str]:
    yield f"<section><h2>{digest.source}{escape(f' on {digest.device}') if digest.device else ''}</h2>"
    yield '<div class="figures">'
    yield from (f"<p><b>{value}</b>{escape(meaning)}</p>" for value, meaning in _figures(digest))
    yield "</div>"
    if digest.total:
        yield f"<p>Total, weighted by the counts: {digest.total}.</p>"
    yield from (plots.speedups(digest, baseline) for baseline in digest.baselines)
    yield f'<div class="pair">{plots.roofline(digest) or ""}{plots.wins(digest) or ""}</div>'
    yield plots.progress(digest) or ""
    if digest.layers:
        yield "<h3>By layer</h3>"
        yield _layer_table(digest)
    yield from _failures(digest)
    yield "</section>"


def page_lines(digests: Iterable[Digest]) -> Iterator[str]:
    yield _HEAD
    yield f"<style>\n{Path(__file__).with_suffix('.css').read_text(encoding='utf-8')}</style>"
    yield "<h1>convtune report</h1>"
    for digest in digests:
        yield from _section(digest)
    yield "</html>"
