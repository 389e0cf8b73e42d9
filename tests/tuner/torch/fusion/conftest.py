import pytest

from tuner.torch import fused


@pytest.fixture
def epilogues(monkeypatch):
    """Gives, for each fused call that convtune has run since it was last asked, what was joined to it."""
    convolve, seen = fused.convolve, []

    def noting(x, w, geometry, level, **named):
        result = convolve(x, w, geometry, level, **named)
        if result is not None:
            parts = [name for name in ("scale", "bias", "norm", "residual") if named.get(name) is not None]
            uneven = ["uneven"] if geometry.padding_after else []
            seen.append(" ".join([*uneven, *parts, named.get("activation") or ""]).strip())
        return result

    def take():
        found, seen[:] = seen[:], []
        return found

    monkeypatch.setattr(fused, "convolve", noting)
    return take
