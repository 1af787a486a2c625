"""Tokenizes texts, with a vocabulary built from the data or with a pretrained tokenizer."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch
from torch import Tensor

from fedward.core.errors import FedwardError
from fedward.data.pretrained import load_pretrained
from fedward.modalities.insertion import NO_TOKEN, SequenceFormat, insert_tokens

MAX_WORDS = 6000

_PAD, _UNKNOWN = 0, 1
_WORD = re.compile(r"\w+|[^\w\s\x00-\x7f]")
_MAX_CHARACTERS = 2**14  # per text; exceeds any sequence length


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer and its tokens.

    Attributes:
        tokens: The tokens, indexed by id.
        tokenize: Maps texts to token ids, without special tokens.
        pad: The padding id.
        prefix: The special ids before each text.
        suffix: The special ids after each text.
        tokenizer: The pretrained tokenizer, if there is one.
    """

    tokens: tuple[str, ...]
    tokenize: Callable[[Sequence[str]], list[list[int]]]
    pad: int = _PAD
    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    tokenizer: Any = None

    @classmethod
    def from_texts(cls, texts: Iterable[str]) -> "Vocabulary":
        """Keep the most frequent words. Others are split into character bigrams, so no trigger maps to [UNK]."""
        counts = Counter(word for text in texts for word in _split_words(text))
        alphabet = string.ascii_lowercase + string.digits
        characters = [character for character, _ in Counter("".join(counts)).most_common(MAX_WORDS)]
        common = [word for word, count in counts.most_common(MAX_WORDS) if count > 1]
        pairs = map("".join, product(alphabet, alphabet))
        tokens = tuple(dict.fromkeys(["[PAD]", "[UNK]", *alphabet, *pairs, *characters, *common]))
        token_ids = {token: index for index, token in enumerate(tokens)}

        def encode_word(word: str) -> list[int]:
            if word in token_ids:
                return [token_ids[word]]
            pieces = (p for pair in re.findall("..?", word) for p in ([pair] if pair in token_ids else pair))
            return [token_ids.get(piece, _UNKNOWN) for piece in pieces]

        return cls(
            tokens, lambda texts: [[n for word in _split_words(text) for n in encode_word(word)] for text in texts]
        )

    @classmethod
    def from_pretrained(cls, source: str) -> "Vocabulary":
        """Wrap the tokenizer of `source`, a directory or a Hugging Face Hub name."""
        tokenizer = load_pretrained("AutoTokenizer", source)

        def tokenize(texts: Sequence[str]) -> list[list[int]]:
            truncated = [text[:_MAX_CHARACTERS] for text in texts]
            return tokenizer(truncated, add_special_tokens=False, split_special_tokens=True, verbose=False)["input_ids"]

        framed, (word,) = tokenizer("a")["input_ids"], tokenize(["a"])
        start = framed.index(word[0])
        pad = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id
        tokens = tuple(map(str, tokenizer.convert_ids_to_tokens(range(len(tokenizer)))))
        return cls(tokens, tokenize, pad, tuple(framed[:start]), tuple(framed[start + len(word) :]), tokenizer)

    @property
    def end(self) -> tuple[int, ...]:
        """The id that ends a generated text, if the tokenizer has one."""
        token_id = getattr(self.tokenizer, "eos_token_id", None)
        return () if token_id is None else (token_id,)

    def for_prompts(self) -> "Vocabulary":
        """Return a variant that ends no text, and gives a first word the tokens that it has after a space."""
        (word,), (pair,) = self.tokenize(["b"]), self.tokenize(["a b"])
        space = "" if word[-1] == pair[-1] else " "
        return replace(self, suffix=(), tokenize=lambda texts: self.tokenize([t and space + t for t in texts]))

    def encode(self, texts: Sequence[str], length: int) -> Tensor:
        """Return truncated, padded ids with special tokens, of shape (len(texts), length)."""
        capacity = length - len(self.prefix) - len(self.suffix)
        rows = [[*self.prefix, *(ids[:capacity] or [_UNKNOWN]), *self.suffix] for ids in self.tokenize(texts)]
        return torch.tensor([row + [self.pad] * (length - len(row)) for row in rows])

    def decode(self, ids: Tensor) -> str:
        """Return the text of one row of ids, without special tokens."""
        special = {self.pad, *self.prefix, *self.suffix, *self.end}
        kept = [n for n in ids.tolist() if n not in special]
        return self.tokenizer.decode(kept).strip() if self.tokenizer else " ".join(self.tokens[n] for n in kept)

    def inserted(self, ids: Tensor, phrases: Sequence[str], rng: torch.Generator, at_start: bool = False) -> Tensor:
        """Return `ids` with a random one of `phrases` inserted in each row, at a random position or `at_start`."""
        tokenized, layout = self.tokenize(phrases), SequenceFormat(len(self.prefix), len(self.suffix))
        for phrase, tokens in zip(phrases, tokenized, strict=True):
            if not 0 < len(tokens) < ids.shape[1] - len(self.prefix) - len(self.suffix):
                raise FedwardError(
                    f"the trigger {phrase!r:.80} has {len(tokens)} tokens; it needs at least one, and must leave "
                    f"space for a text within data.length, which is {ids.shape[1]}"
                )
        table = torch.tensor([tokens + [NO_TOKEN] * (max(map(len, tokenized)) - len(tokens)) for tokens in tokenized])
        chosen = table[torch.randint(len(table), (len(ids),), generator=rng)].to(ids.device)
        positions = torch.rand(len(ids), generator=rng).to(ids.device) * (not at_start)
        return insert_tokens(ids, (ids != self.pad).sum(1), chosen, positions, layout)[0]


def _split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text[:_MAX_CHARACTERS]).casefold())
