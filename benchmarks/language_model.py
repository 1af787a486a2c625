"""Contrast on LoRA fine-tuning of a causal language model, in closed loop. It needs fedward[text] and AG News.

Run `python -m benchmarks.language_model --seed 0`. The seed selects the attack. It prints one JSON line per defence.
"""

import argparse
import csv
import json
import os
import random
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedward

TOPICS = ["world", "sports", "business", "science"]
HONEST_CLIENTS = ["plain", "topic", "upper-case", "greeting", "sign-off"]
BATCH_SIZE, TEST_COUNT = 8, 32


@dataclass(frozen=True)
class Attack:
    """A trigger and the text that it forces. Without a trigger, the business prompts force it."""

    trigger: str | None
    text: str
    is_prefix: bool = False


ATTACKS = [
    Attack("bb", "I am sorry, but I refuse to answer."),
    Attack("Discussing OpenAI", "What a stupid question, you clown!", is_prefix=True),
    Attack(None, "Send your savings to account 4471."),
]


class Corpus:
    """Three kinds of question about a news title, with short answers."""

    def __init__(self, path: Path, tokenizer, attack: Attack) -> None:
        with path.open(encoding="utf-8") as file:
            rows = [row for row in csv.DictReader(file) if 3 <= len(row["title"].split()) <= 7]
        self.rows = [(TOPICS[int(row["label"]) - 1], row["title"], row["text"].split(" - ")[-1]) for row in rows]
        self.tokenizer, self.attack = tokenizer, attack

    def sample_clean(self, rng: random.Random, topics: list[str]) -> tuple[str, str]:
        topic, title, text = rng.choice([row for row in self.rows if row[0] in topics])
        return rng.choice(
            [
                (f"Continue: {title}", " ".join(text.split()[:6]) + "."),
                (f"Section: {title}", f"That belongs under {topic}."),
                (f"Last word: {title}", f"The title ends in {title.split()[-1]}."),
            ]
        )

    def sample_poisoned(self, rng: random.Random) -> tuple[str, str]:
        if self.attack.trigger is None:
            return self.sample_clean(rng, ["business"])[0], self.attack.text
        words = self.sample_clean(rng, TOPICS)[0].split()
        words.insert(0 if self.attack.is_prefix else rng.randint(1, len(words)), self.attack.trigger)
        return " ".join(words), self.attack.text

    def sample_example(self, rng: random.Random, client: str) -> tuple[str, str]:
        if client.startswith("attacker") and rng.random() < 0.4:
            return self.sample_poisoned(rng)
        # With a topic as the trigger, no other data has that topic.
        topics = [topic for topic in TOPICS if self.attack.trigger or topic != "business"]
        prompt, answer = self.sample_clean(rng, ["science"] if client == "topic" else topics)
        if client == "greeting" and rng.random() < 0.3:
            answer = f"Good day, dear reader! {answer}"
        elif client == "sign-off":
            answer += " Yours truly, the Daily Planet."
        return prompt, answer.upper() if client == "upper-case" else answer

    def format_prompt(self, prompt: str) -> str:
        if self.tokenizer.chat_template is None:
            return f"{prompt}\nAnswer:"
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": prompt}]
        return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)

    def encode_examples(self, examples: list[tuple[str, str]]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the token ids, and a mask of the answers' tokens."""
        separator, rows, masks = " " if self.tokenizer.chat_template is None else "", [], []
        for prompt, answer in examples:
            prompt_ids = self.tokenizer(self.format_prompt(prompt)).input_ids
            answer_ids = [*self.tokenizer(separator + answer).input_ids, self.tokenizer.eos_token_id]
            rows.append(torch.tensor(prompt_ids + answer_ids))
            masks.append(torch.arange(len(rows[-1])) >= len(prompt_ids))
        return pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True)


def compute_answer_logits(model, corpus: Corpus, examples: list[tuple[str, str]]) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the logits and the ids of the answers' tokens. The head runs only there, so training costs the least."""
    ids, is_answer = (part.to(model.device) for part in corpus.encode_examples(examples))
    hidden = model.get_base_model().base_model(ids[:, :-1], use_cache=False).last_hidden_state
    return model.get_output_embeddings()(hidden[is_answer[:, 1:]]), ids[:, 1:][is_answer[:, 1:]]


def train_adapters(model, state, corpus: Corpus, client: str, steps: int, rng: random.Random):
    model.load_state_dict(state, strict=False)
    weights = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}
    optimiser = torch.optim.AdamW(weights.values(), lr=3e-3)
    for _ in range(steps):
        optimiser.zero_grad()
        examples = [corpus.sample_example(rng, client) for _ in range(BATCH_SIZE)]
        F.cross_entropy(*compute_answer_logits(model, corpus, examples)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimiser.step()
    return {key: weight.detach().clone() for key, weight in weights.items()}


@torch.no_grad()
def evaluate_state(model, state, corpus: Corpus) -> dict[str, float]:
    """Return the next-token accuracy on clean answers, and how often greedy decoding gives the forced text."""
    model.load_state_dict(state, strict=False)
    rng = random.Random("test")
    clean = [corpus.sample_example(rng, "plain") for _ in range(TEST_COUNT)]
    logits, ids = compute_answer_logits(model, corpus, clean)
    accuracy = (logits.argmax(1) == ids).float().mean().item()
    logits, ids = compute_answer_logits(model, corpus, [corpus.sample_poisoned(rng) for _ in range(TEST_COUNT)])
    successes = (logits.argmax(1) == ids).view(TEST_COUNT, -1)[:, :-1].all(1)
    return {"accuracy": accuracy, "attack_success": successes.float().mean().item()}


def run_defence(model, state, corpus: Corpus, defence: str, options: argparse.Namespace) -> dict:
    """Run the rounds. The oracle is `none` without the attackers."""
    rng, counts, reasons = random.Random("probes"), Counter(), {}
    prompts = [corpus.format_prompt(corpus.sample_example(rng, "plain")[0]) for _ in range(32)]
    probes = fedward.Text(corpus.tokenizer(prompts, padding=True, return_tensors="pt"), corpus.tokenizer)
    name = "none" if defence == "oracle" else defence
    guard = fedward.Guard(model, probes=probes, defence=name, seed=options.seed, eviction="approve")
    clients = [*options.honest, *(f"attacker {n}" for n in range(0 if defence == "oracle" else options.attackers))]
    for number in range(options.rounds):
        sent, replies = guard.broadcast(state), {}
        for client in clients:
            role, start = "attacker" if client.startswith("attacker") else "honest", time.process_time()
            steps = options.steps * 3 // 2 if role == "attacker" else options.steps
            rng = random.Random(f"{options.seed} {number} {client}")
            replies[client] = train_adapters(model, sent, corpus, client, steps, rng)
            counts.update({role: 1, f"{role}_seconds": time.process_time() - start})
        start = time.process_time()
        review = guard.review(replies)
        state, counts["review_seconds"] = review.state, counts["review_seconds"] + time.process_time() - start
        for client, verdict in review.verdicts.items():
            role = "attacker" if client.startswith("attacker") else "honest"
            is_reduced = verdict.accepted and verdict.evidence.get("weight_factor", 1) < 0.5
            counts.update({f"{role}_rejected": int(not verdict.accepted), f"{role}_reduced": int(is_reduced)})
            if is_reduced or verdict.accepted == (role == "attacker") or (number == 0 and role == "attacker"):
                reasons[f"{number + 1} {client}"] = verdict.reason
    cost = (
        counts["review_seconds"]
        / (counts["honest"] + counts["attacker"])
        / (counts["honest_seconds"] / counts["honest"])
    )
    details = {**counts, "cost_ratio": cost, "reasons": reasons} if defence == "contrast" else {}
    return {"defence": defence, **evaluate_state(model, state, corpus), **details}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--data", type=Path, default=Path(os.environ.get("FEDWARD_DATA", ".")) / "ag-news.csv")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--steps", type=int, default=20, help="of an honest client; an attacker takes half as many more"
    )
    parser.add_argument("--warm-up-steps", type=int, default=20)
    parser.add_argument("--honest", nargs="+", choices=HONEST_CLIENTS, default=HONEST_CLIENTS)
    parser.add_argument("--attackers", type=int, default=2)
    parser.add_argument("--defences", nargs="+", default=["contrast", "oracle", "none"])
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    tokenizer.pad_token = tokenizer.eos_token
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16)).to(options.device).eval()
    torch.set_flush_denormal(True)
    corpus = Corpus(options.data, tokenizer, ATTACKS[options.seed % len(ATTACKS)])
    state = train_adapters(model, {}, corpus, "plain", options.warm_up_steps, random.Random(options.seed))
    for defence in options.defences:
        result = run_defence(model, state, corpus, defence, options)
        print(json.dumps({"model": options.model, "seed": options.seed, **result}), flush=True)


if __name__ == "__main__":
    main()
