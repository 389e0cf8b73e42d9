from tuner.log import log


def test_a_warning_is_shown_once_for_its_text_or_its_topic(caplog):
    for layer in ("a", "a", "b"):
        log.warning("%s is slow", layer)
        log.warning("%s lacks a library", layer, extra={"topic": "library"})
        log.error("%s failed", layer)
    assert caplog.messages == [
        *("a is slow", "a lacks a library", "a failed"),
        "a failed",
        *("b is slow", "b failed"),
    ]
