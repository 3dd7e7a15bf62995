"""A streamer for `generate()` that prints one row's new text."""

from typing import TYPE_CHECKING

from optimum_gen_hpu.text.reader import TextReader, TextStream

if TYPE_CHECKING:
    from torch import Tensor


class TextPrinter:
    """transformers' `TextStreamer` decodes the whole line again at each token, and prints half characters."""

    def __init__(self, reader: TextReader) -> None:
        self._reader = reader
        self._stream: TextStream | None = None

    def put(self, ids: "Tensor") -> None:
        """The first call brings the prompt, which is not printed."""
        if self._stream is None:
            if ids.dim() > 1 and len(ids) > 1:
                raise ValueError("Streaming prints one row only.")
            self._stream = TextStream(self._reader, [])
        else:
            print("".join(map(self._stream.push, ids.flatten().tolist())), end="", flush=True)

    def end(self) -> None:
        print("" if self._stream is None else self._stream.close(), flush=True)
        self._stream = None
