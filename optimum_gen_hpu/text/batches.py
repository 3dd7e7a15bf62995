"""Several prompts as one padded batch, as `generate()` takes them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .chat import ChatEncoder

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedTokenizerBase


class BatchEncoder:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, as_chat: bool) -> None:
        """With `as_chat`, each prompt is a user's message."""
        self._tokenizer = tokenizer
        self._chats = ChatEncoder(tokenizer) if as_chat else None

    def rows(self, prompts: list[str]) -> list[list[int]]:
        if self._chats is None:
            return self._tokenizer(prompts)["input_ids"]
        return [list(self._chats.encode([{"role": "user", "content": prompt}])) for prompt in prompts]

    def padded(self, prompts: list[str], length: int) -> dict[str, Tensor]:
        """To the longest row, or to `length` if that is above 0. Text is cut to it too, but a chat is not."""
        if self._chats is not None:
            return self._pad(self.rows(prompts), length)
        padding = {"padding": "max_length", "max_length": length} if length > 0 else {"padding": True}
        batch = self._tokenizer(prompts, return_tensors="pt", truncation=length > 0, **padding)
        return {"input_ids": batch["input_ids"], "attention_mask": batch["attention_mask"]}

    def _pad(self, rows: list[list[int]], length: int) -> dict[str, Tensor]:
        """`tokenizer.pad` would print advice that does not apply here."""
        import torch

        width = max(length, *map(len, rows))
        ids = torch.full((len(rows), width), self._tokenizer.pad_token_id)
        mask = torch.zeros_like(ids)
        for number, row in enumerate(rows):
            start = width - len(row) if self._tokenizer.padding_side == "left" else 0
            ids[number, start : start + len(row)] = torch.tensor(row)
            mask[number, start : start + len(row)] = 1
        return {"input_ids": ids, "attention_mask": mask}
