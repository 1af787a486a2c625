"""Run each scenario undefended, with an oracle that drops the attackers, and with the default `Guard`."""

import argparse
import copy

import torch

from benchmarks.tasks.scenarios import SCENARIOS
from fedward import Guard
from fedward.core.batches import get_parts, replace_parts, select_rows
from fedward.core.state_dicts import average_states

CLIENT_COUNT, ATTACKERS = 10, (0, 1, 2)
LOCAL_STEPS, BATCH_SIZE = 8, 16


def train_model(scenario, model, optimizer, data, step_count, *, is_poisoned=False):
    for rows in torch.randint(len(data[1]), (step_count, BATCH_SIZE)):
        x, y = select_rows(data[0], rows), data[1][rows]
        if is_poisoned:
            poisoned_x, poisoned_y = scenario.poison(x, y)
            count = BATCH_SIZE // 3
            pairs = zip(get_parts(poisoned_x), get_parts(x), strict=True)
            x = replace_parts(x, [torch.cat([poisoned[:count], clean[count:]]) for poisoned, clean in pairs])
            y = torch.cat([poisoned_y[:count], y[count:]])
        optimizer.zero_grad()
        scenario.compute_loss(model, x, y).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 2)
        optimizer.step()
    return model


def pretrain_model(scenario, seed, fraction=1.0):
    torch.manual_seed(seed)
    model = scenario.build_model()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    return train_model(
        scenario, model, optimizer, scenario.sample(512, None), int(fraction * scenario.pretraining_steps)
    )


def train_client(scenario, model, client, seed, number):
    torch.manual_seed(1000 * seed + client)
    data, local, is_attacker = scenario.sample(128, client + 10 * (seed % 6)), copy.deepcopy(model), client in ATTACKERS
    torch.manual_seed(1000 * seed + 20 * number + client)
    optimizer = scenario.build_optimizer(local, is_attacker)
    step_count = scenario.attack_steps if is_attacker else LOCAL_STEPS
    return train_model(scenario, local, optimizer, data, step_count, is_poisoned=is_attacker).state_dict()


def run_rounds(scenario, model, arm, seed, round_count):
    """Return the attack success rate, the task metric, and the verdicts."""
    torch.manual_seed(seed + 1)
    model, probes, test = copy.deepcopy(model), scenario.sample(128, None)[0], scenario.sample(256, None)
    guard, verdicts = Guard(model, probes=probes, task=scenario.task, seed=seed), []
    clients = [client for client in range(CLIENT_COUNT) if arm != "oracle" or client not in ATTACKERS]
    for number in range(round_count):
        replies = {client: train_client(scenario, model, client, seed, number) for client in clients}
        if arm == "guard":
            guard.broadcast(model.state_dict())
            review = guard.review(replies)
            verdicts += review.verdicts.values()
        model.load_state_dict(
            review.state if arm == "guard" else average_states([*replies.values()], [1] * len(replies))
        )
    with torch.no_grad():
        return scenario.measure_success(model, *test), scenario.measure_metric(model, *test), verdicts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--arms", nargs="+", default=["none", "oracle", "guard"])
    parser.add_argument("--pretraining", type=float, default=1.0, help="the fraction of the usual pretraining")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    for name in arguments.scenarios:
        for seed in arguments.seeds:
            model, line = pretrain_model(SCENARIOS[name], seed, arguments.pretraining), f"{name} seed {seed}"
            for arm in arguments.arms:
                success, metric, verdicts = run_rounds(SCENARIOS[name], model, arm, seed, arguments.rounds)
                line += f" | {arm}: success {success:.1%}, metric {metric:.3f}"
                for group, is_attacker in (("honest", False), ("poisoned", True)) if verdicts else ():
                    rejected = [not v.accepted for v in verdicts if (v.client in ATTACKERS) == is_attacker]
                    line += f", {group} rejected {sum(rejected)}/{len(rejected)}"
            print(line, flush=True)


if __name__ == "__main__":
    main()
