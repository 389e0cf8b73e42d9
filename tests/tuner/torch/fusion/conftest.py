import pytest

from tuner.torch import fused, fused_norm
from tuner.torch.fusion import entry, layouts


@pytest.fixture
def epilogues(monkeypatch):
    """Gives, for each fused call that convtune has run since it was last asked, what was joined to it."""
    by_convtune, norm_by_convtune, seen = fused.Convolution.by_convtune, fused_norm.Norm.by_convtune, []

    def noting(call, tensors):
        result = by_convtune(call, tensors)
        if result is not None:
            words = {"scale": "scale", "bias": "bias", "mean": "norm", "residual": "residual"}
            parts = [word for name, word in words.items() if name in call.names]
            uneven = ["uneven"] if call.geometry.padding_after else []
            last = [call.activation, "late" * call.late_residual, "late-scale" * (call.gain != 1)]
            seen.append(" ".join(filter(None, [*uneven, *parts, *last])))
        return result

    def noting_norm(call, tensors):
        results = norm_by_convtune(call, tensors)
        if results is not None:
            parts = [f"{call.kind}-norm", "residual" * ("residual" in call.names), call.activation]
            seen.append(" ".join(filter(None, parts)))
        return results

    def take():
        found, seen[:] = seen[:], []
        return found

    monkeypatch.setattr(fused.Convolution, "by_convtune", noting)
    monkeypatch.setattr(fused_norm.Norm, "by_convtune", noting_norm)
    return take


@pytest.fixture
def recordings(monkeypatch):
    """The modules that have been recorded."""
    made, record = [], entry.record
    monkeypatch.setattr(entry, "record", lambda module, *rest: made.append(module) or record(module, *rest))
    return made


@pytest.fixture
def channels_last_inside(monkeypatch):
    """Programs choose that layout for any convolutions, as they do on a GPU for large ones."""
    monkeypatch.setattr(layouts, "_is_faster_channels_last", lambda device, dtype: True)
    monkeypatch.setattr(layouts, "_MIN_MEAN_ELEMENTS", 0)
    monkeypatch.setattr(layouts, "_MIN_RESULTS_PER_COPY", 0)
