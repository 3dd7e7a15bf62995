"""Loads one contender, then answers the pool's requests until its input closes."""

import json
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from typing import TextIO

from optimum_gen_hpu.errors import first_line

from .contender import Contender


def main() -> None:
    # Libraries print, so the replies get the real stdout to themselves.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    contender = Contender(**json.loads(sys.argv[1]))
    if not _answer(replies, contender.load):
        return
    # This imports torch, which must wait until the runtime has started.
    from .trials import Trials

    trials = Trials(contender)
    with contender.cleanup:
        for line in sys.stdin:
            request = json.loads(line)
            _answer(replies, getattr(trials, request.pop("do")), **request)


def _answer(replies: TextIO, action: Callable[..., Mapping[str, object] | None], **arguments: object) -> bool:
    try:
        reply = action(**arguments) or {}
    except Exception as error:
        traceback.print_exc()
        reply = {"error": f"{type(error).__name__}: {first_line(error)}"}
    print(json.dumps(reply), file=replies, flush=True)
    return "error" not in reply


if __name__ == "__main__":
    main()
