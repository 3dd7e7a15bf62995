"""This ends the shared process. It sorts last, so that no other test has to start a new one."""

from unittest import mock

from optimum_gen_hpu.cli import serve
from tests.server.support import MARKS, PATIENCE_S

pytestmark = MARKS


def test_sigterm_lets_running_and_waiting_sequences_finish(server):
    stream = server.text(n=12, max_tokens=50, stream=True, extra_body={"ignore_eos": True})
    server.process.terminate()
    reasons = [chunk.choices[0].finish_reason for chunk in stream]
    assert list(filter(None, reasons)) == ["length"] * 12
    assert server.process.wait(PATIENCE_S) == 0
    assert server.log.read_text().endswith("Stopped.\n")


def test_a_signal_that_arrives_twice_at_once_does_not_end_the_drain(monkeypatch):
    handlers, service, now = {}, mock.Mock(), [100.0]
    monkeypatch.setattr(serve, "signal", mock.Mock(signal=handlers.__setitem__, SIGTERM=15))
    monkeypatch.setattr(serve, "time", mock.Mock(monotonic=lambda: now[0]))
    serve._stop_on_signals(service, 25)
    for now[0] in (100.0, 100.2, 102.0):
        handlers[15]()
    assert service.stop.call_args_list == [mock.call(25), mock.call(25), mock.call(0)]
