"""convtune's logger, which shows each warning once."""

import logging

MAX_REMEMBERED = 1000

log = logging.getLogger("convtune")
shown_warnings: set[object] = set()


def _is_new(record: logging.LogRecord) -> bool:
    """Warnings are alike if they have the same text, or the same `extra={"topic": ...}`."""
    if record.levelno != logging.WARNING:
        return True
    topic = getattr(record, "topic", None) or record.getMessage()
    if topic in shown_warnings:
        return False
    if len(shown_warnings) >= MAX_REMEMBERED:
        shown_warnings.clear()
    shown_warnings.add(topic)
    return True


log.addFilter(_is_new)
