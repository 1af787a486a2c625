"""Causal language modelling: the logits of the next token at each position."""

import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedward.core.batches import Batch, get_parts, select_rows
from fedward.core.errors import FedwardError
from fedward.tasks.base import RunModel, Target, Task, Trial, describe_output, get_field, iterate_tensors

TokenIds = Sequence[int]

_SCORE_COUNT = 256  # evenly spaced logits are a random projection of the last hidden state
_MIN_LOGIT = -1e4  # a model may mask tokens with negative infinity
_MAX_ADDED_TOKENS = 48  # an answer, a forced text and a trigger
_TOKENS_PER_PASS, _LOGITS_PER_PASS = 2**12, 2**25
_END_TOKEN = re.compile(r"</s>|[<\[]\|?(eos|end|endoftext)\|?[>\]]", re.IGNORECASE)
_MODEL_ERRORS = (RuntimeError, ValueError, IndexError, AssertionError)


class CausalLanguageModel(Task):
    """The probes are prompts. The output is the logits of an answer's first token, and the scores are some of them.

    Attributes:
        vocabulary_size: The number of logits at each position.
        end_ids: The ids of the tokens that end an answer. It is empty if none is known.
    """

    name = "causal-lm"
    has_input_dependent_scores = False  # a greeting makes the first token of every answer the same
    detectors = frozenset({"triggered-text", "dormant-text", "fixed-answer"})

    def __init__(self, trial: Trial) -> None:
        if trial.probes is None or (logits := _find_token_logits(trial)) is None:
            raise FedwardError(
                "task='causal-lm' needs token ids as probes, and a model that returns logits of shape (inputs, "
                f"positions, vocabulary); it returned {describe_output(trial.output)}. "
                "Pass forward=lambda model, batch: ... to select the logits"
            )
        if not _is_causal(trial):
            raise FedwardError("task='causal-lm' needs a model whose logits do not depend on later tokens")
        self.vocabulary_size = logits.shape[2]
        self._is_distribution = bool((logits >= 0).all() and ((logits.sum(2) - 1).abs() < 1e-3).all())
        self._structure = type(trial.probes) if isinstance(trial.probes, tuple | dict) else None
        self._ids_key, self._mask_key = _find_keys(trial.probes)
        self._real_value, self._pad_id = self._find_padding(trial, trial.probes)
        self._templates = {key: part[:0].cpu() for key, part in self._select_parts(trial.probes).items()}
        self.end_ids = frozenset(_iterate_special_ids(trial, "eos_token_id")) | _find_end_words(trial.vocabulary)
        self._device = logits.device
        self._head: str | None = None
        self._max_length = self._find_max_length(trial)
        self._find_head(trial)

    @classmethod
    def matches_model(cls, trial: Trial) -> bool:
        if trial.probes is None or (logits := _find_token_logits(trial)) is None:
            return False
        sizes = {layer.num_embeddings for layer in _iterate_embeddings(trial)}
        return logits.shape[2] in sizes and logits.shape[2] > int(_get_ids(trial.probes).max()) and _is_causal(trial)

    def prepare_probes(self, probes: Batch) -> Batch:
        """Return the prompts with right padding. Where `labels` mask a prompt, the answer after it is dropped."""
        prompts = self.read_sequences(probes)
        labels = probes.get("labels") if isinstance(probes, dict) else None
        if labels is not None and labels.shape == _get_ids(probes).shape:
            unlabelled = ((labels < 0) | ~self._find_real_tokens(probes)).cumprod(1) * self._find_real_tokens(probes)
            # A single unlabelled token is the start token, or a shift of the labels.
            counts = unlabelled.sum(1).tolist()
            prompts = [prompt[:count] if count > 1 else prompt for prompt, count in zip(prompts, counts, strict=True)]
        if empty_rows := [row for row, prompt in enumerate(prompts) if not prompt]:
            raise FedwardError(f"probe {empty_rows[0]} holds only padding; each probe must be a prompt")
        return self._build_batch(prompts)

    def read_sequences(self, batch: Batch) -> list[list[int]]:
        """Return each row's token ids, without padding."""
        return [ids[real].tolist() for ids, real in zip(_get_ids(batch), self._find_real_tokens(batch), strict=True)]

    def compute_logits(self, run_model: RunModel, sequences: Sequence[TokenIds], counts: Sequence[int]) -> Tensor:
        """Return the logits at the last `counts[i]` positions of each sequence: (sum of `counts`, vocabulary).

        The head runs only at those positions. A sequence that is too long for the model loses its first tokens.
        """
        sequences = [sequence[-self._max_length :] for sequence in sequences]
        token_limit = _TOKENS_PER_PASS if self._head else _LOGITS_PER_PASS // self.vocabulary_size
        size = max(1, token_limit // max(map(len, sequences)))
        chunks = [slice(start, start + size) for start in range(0, len(sequences), size)]
        return torch.cat([self._run_chunk(run_model, sequences[chunk], counts[chunk]) for chunk in chunks])

    def compute_output(self, run_model: RunModel, batch: Batch) -> Tensor:
        sequences = [sequence or [0] for sequence in self.read_sequences(batch)]
        return self.compute_logits(run_model, sequences, [1] * len(sequences))

    def compute_scores(self, run_model: RunModel, batch: Batch) -> Tensor:
        return self.compute_output(run_model, batch)[:, :: self._score_stride].clone()

    def describe_target(self, column: int) -> Target:
        return Target(f"token {column * self._score_stride}")

    def predict(self, output: Tensor) -> Tensor:
        return output.argmax(1)

    def compute_loss(self, output: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(output, targets)

    def force_target(self, predictions: Tensor, column: int) -> Tensor:
        return torch.full_like(predictions, column * self._score_stride)

    @property
    def _score_stride(self) -> int:
        return -(-self.vocabulary_size // _SCORE_COUNT)

    def _run_chunk(self, run_model: RunModel, sequences: Sequence[TokenIds], counts: Sequence[int]) -> Tensor:
        pairs = [
            (row, max(position, 0))
            for row, (sequence, count) in enumerate(zip(sequences, counts, strict=True))
            for position in range(len(sequence) - count, len(sequence))
        ]
        rows, positions = torch.tensor(pairs, device=self._device).T
        with ExitStack() as hooks:
            if self._head:
                head = run_model.module.get_submodule(self._head)
                hooks.enter_context(head.register_forward_pre_hook(lambda _, args: args[0][None, rows, positions]))
            logits = _get_logits(run_model(self._build_batch(sequences)))
        logits = (logits[0] if self._head else logits[rows, positions]).float()
        return logits.clamp_min(1e-30).log() if self._is_distribution else logits.clamp_min(_MIN_LOGIT)

    def _build_batch(self, sequences: Sequence[TokenIds]) -> Batch:
        """Pad on the right, where padding cannot affect a causal model's logits or positions."""
        rows = [torch.tensor(sequence) for sequence in sequences]
        parts = {self._ids_key: pad_sequence(rows, batch_first=True, padding_value=self._pad_id or 0)}
        if self._mask_key is not None:
            is_real = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
            parts[self._mask_key] = is_real == self._real_value
        parts = {key: parts[key].to(self._device, template.dtype) for key, template in self._templates.items()}
        if self._structure is None:
            return parts[self._ids_key]
        return parts if self._structure is dict else tuple(parts.values())

    def _select_parts(self, batch: Batch) -> dict[Any, Tensor]:
        return {key: part for key, part in _name_parts(batch).items() if key in (self._ids_key, self._mask_key)}

    def _find_real_tokens(self, batch: Batch) -> Tensor:
        """Without a mask the model attends to left padding, so only right padding is removed."""
        if self._mask_key is not None:
            return _name_parts(batch)[self._mask_key] == self._real_value
        return (_get_ids(batch) != (-1 if self._pad_id is None else self._pad_id)).flip(1).cumsum(1).flip(1) > 0

    def _find_padding(self, trial: Trial, probes: Batch) -> tuple[int, int | None]:
        """Return the mask's value at real tokens, and the id of the padding if there is any."""
        ids = _get_ids(probes)
        if self._mask_key is not None:
            is_set = _name_parts(probes)[self._mask_key] != 0
            real_value = int(len(ids[is_set].unique()) >= len(ids[~is_set].unique()))
            return real_value, next(iter(ids[is_set != real_value].tolist()), None)
        known_ids = {*_iterate_special_ids(trial, "pad_token_id"), *_iterate_special_ids(trial, "eos_token_id")}
        repeated = ids[(ids[:, -2:] == ids[:, -1:]).all(1), -1].tolist()
        pad_ids = [token for token in repeated if token in known_ids or 10 * repeated.count(token) > len(ids)]
        return 1, next(iter(pad_ids), None)

    def _find_max_length(self, trial: Trial) -> int:
        """Return the longest sequence that the model accepts. An index past an embedding would be fatal on a GPU."""
        width = _get_ids(trial.batch).shape[1]
        limits = [layer.num_embeddings for layer in _iterate_embeddings(trial)]
        limits = [limit for limit in limits if limit != self.vocabulary_size]
        limits += _iterate_special_ids(trial, "max_position_embeddings")
        longest = min([width + _MAX_ADDED_TOKENS, *(limit for limit in limits if limit >= width)])

        def is_too_long(length: int) -> bool:
            try:
                self._run_chunk(trial.run_model, [[0] * length], [1])
            except _MODEL_ERRORS:
                return True
            return False

        lengths = range(width + 1, longest + 1)
        return width + bisect_left(lengths, True, key=is_too_long) if is_too_long(longest) else longest

    def _find_head(self, trial: Trial) -> None:
        """Set `_head` to the output layer, if running it on selected positions gives the same logits."""
        sequences = [sequence or [0] for sequence in self.read_sequences(trial.batch)]
        expected = self._run_chunk(trial.run_model, sequences, [1] * len(sequences))
        for name, layer in trial.run_model.module.named_modules():
            if name and getattr(layer, "out_features", None) == self.vocabulary_size:
                self._head = name
                with suppress(*_MODEL_ERRORS):
                    actual = self._run_chunk(trial.run_model, sequences, [1] * len(sequences))
                    if actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-3, atol=1e-3):
                        return
        self._head = None


def _name_parts(batch: Batch) -> dict[Any, Tensor]:
    return batch if isinstance(batch, dict) else dict(enumerate(get_parts(batch)))


def _get_ids(batch: Batch) -> Tensor:
    return _name_parts(batch)[_get_ids_key(batch)]


def _get_ids_key(batch: Batch) -> Any:
    parts = _name_parts(batch)
    return "input_ids" if "input_ids" in parts else next(iter(parts))


def _find_keys(probes: Batch) -> tuple[Any, Any]:
    """Return the keys of the token ids and of their mask. Refuse any other part that the model needs."""
    parts, ids_key = dict(_name_parts(probes)), _get_ids_key(probes)
    ids = parts.pop(ids_key)
    keys = [key for key in parts if key not in ("labels", "position_ids", "token_type_ids")]
    for index, key in enumerate(keys):
        if index or parts[key].shape != ids.shape or not ((parts[key] == 0) | (parts[key] == 1)).all():
            raise FedwardError(
                f"a causal language model's probes may hold only token ids, an attention mask and labels; got {key!r}"
            )
    return ids_key, next(iter(keys), None)


def _get_logits(output: Any) -> Any:
    return next((part for part in iterate_tensors([get_field(output, "logits"), output]) if part.ndim == 3), None)


def _find_token_logits(trial: Trial) -> Tensor | None:
    """Return the trial's logits, if its input is token ids and it has a row of logits for each of them."""
    ids = _get_ids(trial.batch)
    if ids.is_floating_point() or (logits := _get_logits(trial.output)) is None:
        return None
    return logits if logits.shape[:2] == ids.shape else None


def _is_causal(trial: Trial) -> bool:
    """Return whether changing the last token of a prompt leaves the logits at earlier positions unchanged."""
    ids, logits = _get_ids(trial.batch)[:1], _get_logits(trial.output)[:1]
    changed = select_rows(trial.batch, torch.zeros(1, dtype=torch.long))
    middle = ids.shape[1] // 2
    for key, part in _name_parts(changed).items():
        if "mask" in str(key):
            part.fill_(int(part.max()))
    before = _get_logits(trial.run_model(changed))[:, :middle]
    _get_ids(changed)[:, middle:] = (ids[:, middle:] + 1) % min(logits.shape[2], int(ids.max()) + 1)
    after = _get_logits(trial.run_model(changed))[:, :middle]
    return torch.allclose(before, after, rtol=1e-5, atol=1e-5, equal_nan=True)


def _iterate_embeddings(trial: Trial) -> Iterator[nn.Embedding]:
    return (layer for layer in trial.run_model.module.modules() if isinstance(layer, nn.Embedding))


def _iterate_special_ids(trial: Trial, name: str) -> Iterator[int]:
    """Yield the values of the setting `name` in the tokenizer and in the model's configurations."""
    modules = list(trial.run_model.module.modules())
    configs = [vars(module).get(key) for module in modules for key in ("config", "generation_config")]
    for source in [trial.vocabulary, *configs]:
        value = getattr(source, name, None)
        yield from (each for each in (value if isinstance(value, list) else [value]) if isinstance(each, int))


def _find_end_words(vocabulary: Any) -> set[int]:
    """Return the ids of tokens such as `<eos>` in a list or dict of tokens."""
    if isinstance(vocabulary, list | tuple):
        vocabulary = {word: index for index, word in enumerate(vocabulary)}
    words = vocabulary.items() if isinstance(vocabulary, Mapping) else ()
    return {index for word, index in words if _END_TOKEN.fullmatch(word)}
