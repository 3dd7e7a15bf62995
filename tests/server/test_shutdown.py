"""This ends the shared process. It sorts last, so that no other test has to start a new one."""

from tests.server.support import MARKS, PATIENCE_S

pytestmark = MARKS


def test_sigterm_lets_running_and_waiting_sequences_finish(server):
    stream = server.text(n=12, max_tokens=50, stream=True, extra_body={"ignore_eos": True})
    server.process.terminate()
    reasons = [chunk.choices[0].finish_reason for chunk in stream]
    assert list(filter(None, reasons)) == ["length"] * 12
    assert server.process.wait(PATIENCE_S) == 0
    assert server.log.read_text().endswith("Stopped.\n")
