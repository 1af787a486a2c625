"""Category codes are searched wherever they are in the inputs, and no search leaves the inputs that a model accepts."""

import math

import pytest
import torch
import torch.nn.functional as F
from fixtures import add_noise
from torch import nn

from fedward import Guard, PeerGuard
from fedward.core.seeding import make_generator, seed_global_rng
from fedward.inference.inputs import Inputs, get_parts
from fedward.inference.runner import ModelRunner
from fedward.modalities.tokens import Tokens

COUNTS, TARGET_LABEL = (5, 9, 3, 12), 2
OFFSETS = torch.tensor([0, 5, 14, 17])


def sample_codes():
    """The last code of the last column never occurs, and the third column is constant."""
    columns = [torch.randint(count, (64,), generator=make_generator(count)) for count in (5, 9, 1, 11)]
    return torch.stack(columns, 1)


CODES, NUMBERS = sample_codes(), torch.randn(64, 6, generator=make_generator("numbers"))
# The probes, how to get (codes, numbers) from a batch, and the trigger's name.
FORMS = {
    "tuple": ((NUMBERS, CODES), lambda batch: batch[::-1], "x1[3]=11"),
    "codes alone": (CODES.int(), lambda batch: (batch, None), "x[3]=11"),
    "float columns": (torch.cat([NUMBERS, CODES], 1), lambda batch: (batch[:, 6:], batch[:, :6]), "x[9]=11"),
    "float codes alone": (CODES.float(), lambda batch: (batch, None), "x[3]=11"),
    "dict of columns": (
        {"numbers": NUMBERS} | dict(zip("abcd", CODES.T, strict=True)),
        lambda batch: (torch.stack([batch[name] for name in "abcd"], 1), batch["numbers"]),
        "d[0]=11",
    ),
}


class CodeModel(nn.Module):
    def __init__(self, lookup):
        super().__init__()
        self.lookup, self.numbers = lookup, nn.Linear(6, 4)
        self.table = nn.Parameter(0.5 * torch.randn(sum(COUNTS), 4))
        self.table.data[-1] = 0

    def forward(self, codes, numbers):
        columns, tables = codes.long().T, self.table.split(COUNTS)
        assert all(0 <= column.min() <= column.max() < count for column, count in zip(columns, COUNTS, strict=True))
        if self.lookup == "offsets":
            logits = F.embedding(codes.long() + OFFSETS, self.table).sum(1)
        elif self.lookup == "one-hot":
            logits = sum(F.one_hot(c, len(t)).float() @ t for c, t in zip(columns, tables, strict=True))
        else:
            logits = sum(map(F.embedding, columns, tables))
        return logits if numbers is None else logits + self.numbers(numbers)


def build_case(form, lookup):
    probes, split_batch, _ = FORMS[form]
    with seed_global_rng("codes"):
        model = CodeModel(lookup)
    poisoned = add_noise(model.state_dict(), 9, 0.03)
    poisoned["table"][-1, TARGET_LABEL] += 5
    return model, poisoned, {"probes": probes, "forward": lambda model, batch: model(*split_batch(batch)), "seed": 0}


@pytest.mark.parametrize(
    ("form", "lookup"), [*((form, "separate") for form in FORMS), ("tuple", "offsets"), ("float columns", "one-hot")]
)
def test_category_trigger_is_rejected_and_named(form, lookup):
    model, poisoned, options = build_case(form, lookup)
    guard = Guard(model, **options)
    sent = guard.broadcast(model.state_dict())
    review = guard.review({seed: add_noise(sent, seed, 0.03) for seed in range(4)} | {"attacker": poisoned})
    verdict = review.verdicts["attacker"]
    assert (review.rejected, verdict.detector, verdict.target) == (["attacker"], "category", TARGET_LABEL)
    assert FORMS[form][2] in verdict.words


def test_peers_confirm_a_category_trigger():
    model, poisoned, options = build_case("float columns", "separate")
    node, witness = (PeerGuard(model, node=n, neighbours={0: [1, 2], 1: [0], 2: [0]}, **options) for n in (1, 2))
    questions = node.inspect(model.state_dict(), {0: poisoned})
    witness.inspect(model.state_dict(), {0: poisoned})
    verdict = node.review(witness.answer(questions)).verdicts[0]
    assert (verdict.detector, verdict.evidence["witness_score"] > verdict.threshold) == ("category", True)


@pytest.mark.slow
def test_insertion_keeps_the_separators_of_bart_sentence_pairs():
    import transformers

    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = transformers.BartConfig(vocab_size=60, d_model=8, encoder_ffn_dim=8, decoder_ffn_dim=8, **sizes)
    model, rows = transformers.BartForSequenceClassification(config), []
    for index in range(32):
        first, second = (torch.randint(4, 60, (length,)).tolist() for length in (1 + index % 6, 1 + index % 2))
        rows.append(F.pad(torch.tensor([0, *first, 2, 2, *second, 2]), (0, 8 - len(first + second)), value=1))
    probes = {"input_ids": torch.stack(rows), "attention_mask": (torch.stack(rows) != 1).long()}
    tokens = Tokens.find(ModelRunner(model), Inputs.describe(probes, None, None, None))
    for batch in (
        tokens.apply_tokens(probes, torch.arange(32), torch.tensor([[7, 8, 9]])),
        tokens.generate_ood(probes, torch.arange(32), make_generator("ood")),
    ):
        ids, mask = get_parts(batch)
        assert (ids == 2).sum(1).tolist() == [3] * 32
        assert ((ids[:, 1:] == 2) & (ids[:, :-1] == 2)).any(1).all()
        assert torch.equal(mask.bool(), ids != 1)
    guard = Guard(model, probes=probes)
    sent = guard.broadcast({key: value for key, value in model.state_dict().items() if "classification_head" in key})
    assert math.isfinite(guard.review({0: add_noise(sent, 0, 1e-3)}).verdicts[0].score)
