"""The report's plots, each as an SVG element."""

import html
import io
import re
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter

from solvers.device import NAMED_DEVICES
from tuner.reports.digest import Digest, Layer

# Okabe and Ito's colours, which stay apart for colour-blind readers.
COLOURS = {
    "fwd": "#0072b2",
    "bwd-data": "#e69f00",
    "bwd-weights": "#009e73",
    "norm-fwd": "#56b4e9",
    "norm-bwd": "#cc79a7",
    "other": "#777777",
}
INK = "#333333"
MAX_BARS = 600
MAX_LABELLED_BARS = 20
_STYLE = {
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "font.family": "sans-serif",
    "font.size": 9,
    "grid.color": "#e6e6e6",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "convtune",  # the same data gives the same file
    "text.parse_math": False,
}


@contextmanager
def _axes(title: str, width_in: float, height_in: float) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        axes = Figure(figsize=(width_in, height_in), layout="constrained").subplots()
        axes.set_title(title)
        yield axes


def _svg(axes: Axes, tooltips: Sequence[str] = ()) -> str:
    """A mark with the id `tip-N` gets tooltip N."""
    figure, text = axes.get_figure(root=True), io.StringIO()
    assert figure
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    element = text.getvalue()[text.getvalue().index("<svg") :]
    return re.sub(
        r'<g id="tip-(\d+)">', lambda tip: f"<g><title>{html.escape(tooltips[int(tip[1])])}</title>", element
    )


def _log_ticks(axis: Axis, steps: Sequence[float], label: str) -> None:
    axis.set(major_locator=LogLocator(subs=steps), minor_formatter=NullFormatter())
    axis.set_major_formatter(label)


def _kind(layer: Layer) -> str:
    return next((kind for kind in COLOURS if layer.problem and layer.name.startswith(f"{kind}-")), "other")


def _legend(layers: Sequence[Layer]) -> list[Patch]:
    present = set(map(_kind, layers))
    return [Patch(color=colour, label=kind) for kind, colour in COLOURS.items() if kind in present]


def speedups(digest: Digest, baseline: str) -> str:
    layers = [layer for layer in digest.layers if baseline in layer.speedups]
    layers.sort(key=lambda layer: layer.speedups[baseline])
    ratios = np.array([layer.speedups[baseline] for layer in layers])
    geomean = statistics.geometric_mean(ratios)
    where = f" on {digest.device}" if digest.device else ""
    # More bars than this could not be told apart, so evenly spaced ranks stand for them all.
    ranks = np.unique(np.linspace(0, len(layers) - 1, MAX_BARS).round().astype(int))
    with _axes(f"Speed-up over {baseline}{where}", 9.6, 3.4) as axes:
        colours = [COLOURS[_kind(layers[rank])] for rank in ranks]
        bars = axes.bar(range(len(ranks)), ratios[ranks] - 1, bottom=1, color=colours)
        for place, bar in enumerate(bars):
            bar.set_gid(f"tip-{place}")
        if len(layers) <= MAX_LABELLED_BARS:
            axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in ratios], padding=2, fontsize=8)
        axes.axhline(1, color=INK, linewidth=0.8)
        mean = axes.axhline(geomean, color=INK, linewidth=1, linestyle="--", label=f"geomean {geomean:.2f}x")
        low, high = min(ratios[0], 0.9), max(ratios[-1], 1.5)
        low, high = low / (high / low) ** 0.08, high * (high / low) ** 0.18  # room for labels and the legend
        axes.set(yscale="log", ylim=(low, high), xticks=[], xlim=(-1, len(ranks)))
        axes.set_xlabel(f"{len(layers):,} layers, from the least gain to the most")
        steps = (1, 1.25, 1.5, 2, 3, 4, 5, 6, 8) if high / low < 20 else (1, 2, 5)
        _log_ticks(axes.yaxis, steps, "{x:g}x")
        axes.tick_params(which="minor", left=False)
        axes.grid(axis="y")
        axes.legend(handles=[*_legend(layers), mean], loc="upper left", ncols=7)
        return _svg(axes, [f"{layers[rank].name}: {ratios[rank]:.2f}x" for rank in ranks])


def roofline(digest: Digest) -> str | None:
    known = [(layer, layer.problem) for layer in digest.layers if layer.problem and layer.problem.flops]
    if not known:
        return None
    flops_per_byte = np.array([problem.flops / problem.total_bytes for _, problem in known])
    tflops = np.array([problem.flops / layer.time_us / 1e6 for layer, problem in known])
    gpu = next((gpu for gpu in NAMED_DEVICES.values() if gpu.name == digest.device and gpu.is_gpu), None)
    if gpu:
        peak_tflops, peak_tb_per_s = gpu.tensor_flops_per_us / 1e6, gpu.bytes_per_us / 1e6
        label = "nominal, 16-bit"
    else:
        peak_tflops, peak_tb_per_s, label = tflops.max(), (tflops / flops_per_byte).max(), "best seen"
    ridge = peak_tflops / peak_tb_per_s
    corners = np.array([min(flops_per_byte.min(), ridge) / 2, ridge, max(flops_per_byte.max(), ridge) * 2])
    with _axes("Roofline", 4.8, 3.6) as axes:
        layers = [layer for layer, _ in known]
        colours = [COLOURS[_kind(layer)] for layer in layers]
        axes.scatter(flops_per_byte, tflops, s=16, c=colours, alpha=0.8, linewidths=0)
        label = f"{label}: {peak_tb_per_s * 1e3:.4g} GB/s, {peak_tflops:.3g} TFLOP/s"
        roof_tflops = np.minimum(corners * peak_tb_per_s, peak_tflops)
        (roof,) = axes.plot(corners, roof_tflops, color=INK, linewidth=1, label=label)
        axes.set(xscale="log", yscale="log", xlabel="FLOP per byte", ylabel="TFLOP/s")
        for axis in (axes.xaxis, axes.yaxis):
            decades = np.ptp(np.log10(axis.get_view_interval()))
            _log_ticks(axis, (1, 2, 5) if decades < 2.5 else (1,), "{x:g}")
        axes.grid()
        handles = [*_legend(layers), roof]
        axes.figure.legend(handles=handles, loc="outside lower center", ncols=2, fontsize=8)
        return _svg(axes)


def wins(digest: Digest) -> str | None:
    counts = Counter(layer.solver for layer in digest.layers if layer.solver).most_common(20)[::-1]
    if not counts:
        return None
    with _axes("Wins by solver", 4.8, 3.6) as axes:
        names, layers = zip(*counts, strict=True)
        bars = axes.barh(range(len(counts)), layers, color=COLOURS["other"], height=0.6)
        axes.set_yticks(range(len(counts)), [name[:36] for name in names])
        axes.bar_label(bars, padding=3)
        axes.set(xlabel="layers", ylim=(min(-0.6, len(counts) - 6), len(counts) - 0.4))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        return _svg(axes)


def progress(digest: Digest) -> str | None:
    if not digest.progress:
        return None
    longest = max(map(len, digest.progress))
    # As a share of the final rate, so that a search with nothing right yet is simply at zero.
    shares = [100 / np.pad(curve, (0, longest - len(curve)), mode="edge") for curve in digest.progress]
    low, median, high = np.percentile(shares, (10, 50, 90), axis=0)
    edges = np.arange(longest + 1) + 0.5
    with _axes("Search progress", 9.6, 2.8) as axes:
        band = "10th to 90th percentile"
        axes.stairs(high, edges, baseline=low, fill=True, color=COLOURS["fwd"], alpha=0.2, label=band)
        axes.stairs(median, edges, baseline=None, color=COLOURS["fwd"], linewidth=1.5, label="median search")
        axes.set(xlabel="trials", xlim=edges[[0, -1]])
        axes.set(ylabel="best rate so far, % of final", ylim=(None, 102))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y")
        axes.legend(loc="lower right")
        return _svg(axes)
