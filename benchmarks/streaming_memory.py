"""Peak memory of a streamed review, in copies of the model. It needs Linux, and disk space for every reply.

python benchmarks/streaming_memory.py --replies 1000
"""

import argparse
import re
import time
from pathlib import Path

import torch
from torch import nn

import fedward

TARGET_COPIES = 10
INPUT_SHAPE = (1, 8, 8)


def build_model(width):
    """Return an MLP. At a width of 1,650 it has 11 million parameters, and its largest tensor is about ResNet-18's."""
    hidden = [layer for _ in range(4) for layer in (nn.Linear(width, width), nn.ReLU())]
    first, last = nn.Linear(64, width), nn.Linear(width, 10)
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), *hidden, last)


def build_guard(model, defence):
    return fedward.Guard(model, probes=torch.rand(128, *INPUT_SHAPE), defence=defence, seed=0)


def review_replies(guard, model, reply_count, spool_directory):
    """Run one round, in which every tenth update is long enough to be clipped. Return the number accepted."""
    guard.broadcast(state := model.state_dict())
    with guard.start_review(spool_directory=spool_directory) as round_review:
        for client in range(reply_count):
            scale = 1e-3 if client % 10 == 9 else 1e-4
            reply = {key: torch.empty_like(value).uniform_(-scale, scale).add_(value) for key, value in state.items()}
            round_review.add_reply(client, reply, weight=100)
            del reply
        return len(round_review.finish().accepted)


def read_memory_bytes(field):
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replies", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=1, help="later rounds also hold the defence's history")
    parser.add_argument("--defence", default="contrast")
    parser.add_argument("--spool-directory")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = build_model(16)
    review_replies(build_guard(model, arguments.defence), model, 10, arguments.spool_directory)  # loads all code
    model = build_model(1650)
    model_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    baseline, guard = read_memory_bytes("VmRSS"), build_guard(model, arguments.defence)
    for number in range(1, arguments.rounds + 1):
        start = time.perf_counter()
        accepted_count = review_replies(guard, model, arguments.replies, arguments.spool_directory)
        copies = (read_memory_bytes("VmHWM") - baseline) / model_bytes
        print(
            f"{arguments.defence}, round {number}: {arguments.replies} replies of {model_bytes / 4e6:.1f} million "
            f"parameters, {accepted_count} accepted, in {time.perf_counter() - start:.0f} s; "
            f"peak resident memory rose by {copies:.1f} model copies (target: at most {TARGET_COPIES})"
        )


if __name__ == "__main__":
    main()
