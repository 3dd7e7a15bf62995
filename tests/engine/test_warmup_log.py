"""What a log sees of a long warm-up."""

import logging

from optimum_gen_hpu.engine import warmup


def test_a_log_gets_a_line_for_each_minute_of_warm_up(caplog):
    ran = []
    with caplog.at_level(logging.INFO, "optimum_gen_hpu"):
        warmup.run([lambda: ran.append(1)] * 7, progress=True, clock=lambda: 25 * len(ran))
    assert caplog.messages == ["Warm-up has run 3 of 7 passes", "Warm-up has run 6 of 7 passes"]
