"""Users' own processors and criteria. They live here so that the oracle process can import them."""

import torch


class Recorder:
    """Keeps the histories that it sees."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append(input_ids.tolist())
        return scores


def favour_by_history(input_ids, scores):
    """Depends on the newest token and on the width, and writes in place."""
    favoured = (input_ids[:, -1:] * 7 + input_ids.shape[1]) % scores.shape[1]
    return scores.copy_(scores.scatter_add(1, favoured, torch.full_like(scores[:, :1], 3.0)))


def stop_on_multiple_of_five(input_ids, scores, **_):
    return input_ids[:, -1] % 5 == 0


def allow_by_row(row, ids):
    return [token for token in range(3, 90) if token % 3 == (row + int(ids[-1])) % 3]


class Streamer:
    def __init__(self, fail_at=None, error=RuntimeError):
        self.chunks, self.ended, self._fail_at, self._error = [], False, fail_at, error

    def put(self, tokens):
        if len(self.chunks) == self._fail_at:
            raise self._error("the reader has gone")
        self.chunks.append(tokens.tolist())

    def end(self):
        self.ended = True
