"""Compiles requests' grammars, so that neither a step nor another request's prompt waits for one."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from optimum_gen_hpu.params import check_grammar_size
from optimum_gen_hpu.text.formats.parts import Wanted
from optimum_gen_hpu.text.grammars.compiler import Grammar, GrammarCompiler
from optimum_gen_hpu.text.grammars.source import GrammarSource

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_LONG_GRAMMAR = 2**15  # characters; a schema of this length takes some tens of milliseconds
_SHORT_THREADS = 4  # a short grammar can be a slow one too


class GrammarThreads:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._compiler = GrammarCompiler(tokenizer)
        self._compiler.prepare()  # it holds the GIL, so not while requests run
        self._short = ThreadPoolExecutor(_SHORT_THREADS, "grammar")
        self._long = ThreadPoolExecutor(1, "grammar")

    async def compile(self, wanted: Wanted, write: Callable[[Wanted], GrammarSource]) -> Grammar:
        """Raises ValueError."""
        schemas = json.dumps([tool.schema for tool in wanted.tools], ensure_ascii=False)
        check_grammar_size("tools", schemas)
        is_long = len(schemas) + len(json.dumps(wanted.answer)) > _LONG_GRAMMAR
        threads = self._long if is_long else self._short
        return await asyncio.wrap_future(threads.submit(lambda: self._compiler.compile(write(wanted))))

    def close(self) -> None:
        for threads in (self._short, self._long):
            threads.shutdown(wait=False, cancel_futures=True)
