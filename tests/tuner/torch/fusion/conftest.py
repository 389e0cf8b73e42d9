import pytest

from tuner.torch import fused


@pytest.fixture
def epilogues(monkeypatch):
    """Gives, for each fused call that convtune has run since it was last asked, what was joined to it."""
    by_convtune, seen = fused.Convolution.by_convtune, []

    def noting(call, tensors):
        result = by_convtune(call, tensors)
        if result is not None:
            words = {"scale": "scale", "bias": "bias", "mean": "norm", "residual": "residual"}
            parts = [word for name, word in words.items() if name in call.names]
            uneven = ["uneven"] if call.geometry.padding_after else []
            seen.append(" ".join([*uneven, *parts, call.activation or ""]).strip())
        return result

    def take():
        found, seen[:] = seen[:], []
        return found

    monkeypatch.setattr(fused.Convolution, "by_convtune", noting)
    return take
