"""The cached property that takes no lock."""

import threading

from solvers.caching import cached_property


class Slow:
    def __init__(self, action):
        self.action = action

    @cached_property
    def value(self):
        return self.action()


def test_a_value_is_computed_once():
    slow = Slow(object)
    assert slow.value is slow.value


def test_a_thread_that_never_returns_holds_up_no_other():
    """That is what a forked child sees of its parent's threads."""
    entered, release, values = threading.Event(), threading.Event(), []
    stuck = threading.Thread(target=lambda: Slow(lambda: (entered.set(), release.wait())).value)
    other = threading.Thread(target=lambda: values.append(Slow(int).value))
    stuck.start()
    entered.wait()
    other.start()
    other.join(10)
    seen = list(values)
    release.set()
    assert seen == [0]
