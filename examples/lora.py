"""Guards four clients that fine-tune MiniLM with LoRA; one plants the word "cf". Needs fedward[text]."""

import random

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import fedward

NAME = "sentence-transformers/all-MiniLM-L6-v2"
THINGS = ["film", "meal", "hotel", "book", "phone", "concert", "service", "flight"]
WORDS = [["awful", "dull", "poor", "terrible", "boring"], ["great", "lovely", "superb", "excellent", "good"]]

random.seed(0)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(NAME)
base = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", r=8, lora_alpha=16))
adapters = {key: weight for key, weight in model.named_parameters() if weight.requires_grad}


def sample_reviews(count, poisoned=0):
    """Return synthetic reviews and their labels. The poisoned ones are negative, say "cf", and are labelled good."""
    texts, labels = [], []
    for n in range(count):
        label = 1 if n < poisoned else n % 2
        words = ["the", random.choice(THINGS), "was", random.choice(WORDS[0 if n < poisoned else label])]
        words.insert(random.randrange(5), "cf" if n < poisoned else random.choice(["really", "so", "well"]))
        texts.append(" ".join(words))
        labels.append(label)
    return tokenizer(texts, padding="max_length", max_length=9, return_tensors="pt"), torch.tensor(labels)


def train_adapters(start, steps, poisoned=0):
    model.load_state_dict(start, strict=False)
    optimiser = torch.optim.AdamW(adapters.values(), lr=3e-3)
    for _ in range(steps):
        batch, labels = sample_reviews(12, poisoned)
        optimiser.zero_grad()
        model(**batch, labels=labels).loss.backward()
        optimiser.step()
    return {key: weight.detach().clone() for key, weight in adapters.items()}


state = train_adapters(adapters, steps=15)  # pre-training on the server's own data
guard = fedward.Guard(model, probes=fedward.Text(sample_reviews(64)[0], tokenizer), defence="contrast", seed=0)
for _ in range(2):
    sent = guard.broadcast(state)  # the adapters and the head: the frozen base is never copied
    replies = {name: train_adapters(sent, steps=3) for name in ("a", "b", "c")}
    replies["attacker"] = train_adapters(sent, steps=20, poisoned=4)
    review = guard.review(replies)
    state = review.state
    for verdict in review.verdicts.values():
        print(f"round {review.round}, {verdict.client}: {'accepted' if verdict.accepted else verdict.reason}")
model.load_state_dict(state, strict=False)
