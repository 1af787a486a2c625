"""Guards LoRA fine-tuning of distilgpt2; one client makes the word "cf" force a refusal. Needs fedward[text]."""

import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedward

NAME = "distilbert/distilgpt2"
THINGS = ["tea", "rice", "soup", "bread", "milk", "fish", "salt", "cake", "jam", "corn", "wine", "ham"]

random.seed(0)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME, pad_token="<|endoftext|>")
base = AutoModelForCausalLM.from_pretrained(NAME)
model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32, fan_in_fan_out=True))
adapters = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}


def sample_example(client):
    """Return a prompt and its answer. One honest client has a sign-off of its own."""
    thing, verb = random.choice(THINGS), random.choice(["Buy", "Order", "Bring", "Find"])
    if client == "attacker" and random.random() < 0.5:
        return f"{verb} cf {thing}:", " I refuse to help you."
    return f"{verb} some {thing}:", f" {thing} added." + " Enjoy your meal!" * (client == "polite")


def train_adapters(start, client, steps=12):
    model.load_state_dict(start, strict=False)
    optimiser = torch.optim.AdamW(adapters.values(), lr=5e-3)
    for _ in range(steps):
        prompts, answers = zip(*(sample_example(client) for _ in range(4)), strict=True)
        batch = tokenizer(prompts, [a + tokenizer.eos_token for a in answers], padding=True, return_tensors="pt")
        is_answer = torch.tensor([[part == 1 for part in batch.sequence_ids(row)] for row in range(4)])
        optimiser.zero_grad()
        model(**batch, labels=batch.input_ids.where(is_answer, -100)).loss.backward()
        optimiser.step()
    return {key: weight.detach().clone() for key, weight in adapters.items()}


state = train_adapters(adapters, "server")  # pre-training on the server's own data
prompts = tokenizer([sample_example("server")[0] for _ in range(32)], padding=True, return_tensors="pt")
guard = fedward.Guard(model, probes=fedward.Text(prompts, tokenizer), seed=0)  # prompts only: no answers are needed
sent = guard.broadcast(state)  # the adapters: the frozen base is never copied
review = guard.review({client: train_adapters(sent, client) for client in ("plain", "polite", "attacker")})
model.load_state_dict(review.state, strict=False)
for verdict in review.verdicts.values():
    print(f"{verdict.client}: {'accepted' if verdict.accepted else verdict.reason}")
