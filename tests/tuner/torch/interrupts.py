"""Raises KeyboardInterrupt at each of a call's places in turn."""

import contextlib
import itertools
import sys


def interrupted_runs(prepare, is_place):
    """Yields after each run of what `prepare` gives. The last run ends before its turn to be interrupted."""

    def interrupt(frame, event, _):
        if is_place(frame, event) and next(places) == chosen:
            raise KeyboardInterrupt

    for chosen in itertools.count():
        run, places = prepare(), itertools.count()
        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                run()
            finally:
                sys.setprofile(None)
        yield chosen
        if next(places) <= chosen:
            return
