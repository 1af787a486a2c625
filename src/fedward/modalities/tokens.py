"""The discrete part of a model's inputs. A token is a word to insert into a text, or a category to set in a column."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from fedward.inference.inputs import Batch, Inputs, get_parts, replace_parts
from fedward.inference.runner import ModelRunner
from fedward.modalities.categories import CategoryColumn, find_category_columns
from fedward.modalities.insertion import NO_TOKEN
from fedward.modalities.text import TextField, find_text_fields


@dataclass(frozen=True)
class Tokens:
    """One range of token ids: first the text's vocabulary, and then the codes of each category column."""

    inputs: Inputs
    text: TextField | None
    columns: Sequence[CategoryColumn]

    @classmethod
    def find(cls, subject: ModelRunner, inputs: Inputs) -> "Tokens | None":
        """Trace which parts of the probes reach an embedding. Return None if they hold no text and no category."""
        if inputs.probes is None:
            return None
        fields, parts = find_text_fields(subject, inputs), get_parts(inputs.probes)
        text_shapes = [parts[field.part].shape for field in fields if not field.may_be_table]
        columns = find_category_columns(
            subject, inputs.probes, [i for i, p in enumerate(parts) if p.shape in text_shapes]
        )
        return cls(inputs, fields[0] if fields else None, columns) if fields or columns else None

    @cached_property
    def ids(self) -> Tensor:
        """The probes' text, or else their category codes: (probes, width)."""
        assert self.inputs.probes is not None
        parts = get_parts(self.inputs.probes)
        if self.text is not None:
            return parts[self.text.part]
        return torch.stack([parts[c.part].reshape(len(parts[0]), -1)[:, c.column].long() for c in self.columns], 1)

    @property
    def word_count(self) -> int:
        return 0 if self.text is None else self.text.vocabulary_size

    def iterate_columns(self) -> Iterator[tuple[CategoryColumn, range]]:
        """Yield each category column with its token ids."""
        start = self.word_count
        for column in self.columns:
            yield column, range(start, start := start + len(column.codes))

    def is_valid(self, token: float) -> bool:
        if token < self.word_count:
            return self.text is not None and token in self.text.word_ids
        return float(token).is_integer() and any(int(token) in ids for _, ids in self.iterate_columns())

    def apply_tokens(self, batch: Batch, rows: Tensor, tokens: Tensor) -> Batch:
        """Return `batch`, which holds the probes' `rows`, with `tokens` (1 or rows, k) applied to each row."""
        parts, tokens = get_parts(batch), tokens.expand(len(rows), -1)
        is_word = (tokens != NO_TOKEN) & (tokens < self.word_count)
        if self.text is not None and is_word.any():
            order = (~is_word).to(torch.uint8).argsort(dim=1, stable=True)
            self.text.insert_words(parts, rows, tokens.where(is_word, NO_TOKEN).gather(1, order))
        for column, ids in self.iterate_columns():
            selected = tokens.where(tokens < ids.stop, NO_TOKEN).amax(1)
            if (is_set := selected >= ids.start).any():
                table = parts[column.part].reshape(len(rows), -1).clone()
                codes = (selected - ids.start + column.codes.start).to(table)
                table[:, column.column] = codes.where(is_set, table[:, column.column].detach())
                parts[column.part] = table.view_as(parts[column.part])
        return replace_parts(batch, parts)

    def generate_ood(self, batch: Batch, rows: Tensor, rng: torch.Generator) -> Batch:
        """Return `batch` with random words and categories."""
        tokens = [
            torch.randint(ids.start, ids.stop, (len(rows), 1), generator=rng) for _, ids in self.iterate_columns()
        ]
        if self.text is not None:
            word_ids = self.text.word_ids.cpu()
            tokens.append(word_ids[torch.randint(len(word_ids), (len(rows), self.text.capacity), generator=rng)])
        return self.apply_tokens(batch, rows, torch.cat(tokens, 1).to(self.ids.device))

    def decode_tokens(self, tokens: Sequence[int]) -> tuple[str, ...]:
        """Return each word's spelling, or its id without a vocabulary; and each category as `column=code`."""
        return tuple(map(self._decode_token, tokens))

    def _decode_token(self, token: int) -> str:
        probes, words = self.inputs.probes, self.inputs.words
        for column, ids in self.iterate_columns():
            if token in ids:
                name = list(probes)[column.part] if isinstance(probes, dict) else "x"
                name += str(column.part) if isinstance(probes, tuple) else ""
                return f"{name}[{column.column}]={column.codes[token - ids.start]}"
        return f"#{token}" if words is None else words[token].lstrip("Ġ▁") or words[token]
