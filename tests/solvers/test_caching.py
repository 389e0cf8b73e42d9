"""A first call takes no lock that a forked child could inherit."""

import subprocess
import sys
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


def test_a_first_call_imports_nothing_whose_lock_a_fork_could_inherit(pytestconfig):
    program = """import sys, numpy, tuner
before = set(sys.modules)
tuner.conv_forward(numpy.ones((1, 2, 5, 4), "f"), numpy.ones((2, 2, 3, 3), "f"))
print(*set(sys.modules) - before)"""
    assert not subprocess.check_output([sys.executable, "-c", program], cwd=pytestconfig.rootpath).split()
