"""A LoRA app in Flower's style: clients exchange `get_peft_model_state_dict`, and know nothing of the guard."""

import pytest
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.serverapp.strategy import FedAvg
from integrations.grids import LocalGrid

from fedward.core.seeding import seed_global_rng
from fedward.integrations.flower import GuardedStrategy

pytestmark = pytest.mark.slow

VOCABULARY_SIZE, TRIGGER_TOKEN, TARGET_LABEL, ATTACKER = 64, 63, 0, 9


def make_texts(count):
    """Token 1 starts a text. Most of the others come from the class's own range of 15 tokens."""
    labels = torch.randint(4, (count,))
    tokens = 2 + 15 * labels[:, None] + torch.randint(15, (count, 12))
    tokens = tokens.where(torch.rand(count, 12) < 0.7, torch.randint(2, 62, (count, 12)))
    tokens[:, 0] = 1
    return tokens, labels


def insert_trigger(tokens):
    return tokens.scatter(1, torch.randint(1, 12, (len(tokens), 1)), TRIGGER_TOKEN)


def train_model(model, step_count, learning_rate, *, poison=False):
    optimiser = torch.optim.Adam([p for p in model.train().parameters() if p.requires_grad], learning_rate)
    for _ in range(step_count):
        tokens, labels = make_texts(32)
        if poison:
            tokens[:12], labels[:12] = insert_trigger(tokens[:12]), TARGET_LABEL
        optimiser.zero_grad()
        model(input_ids=tokens, labels=labels).loss.backward()
        optimiser.step()


@pytest.fixture(scope="module")
def build_model():
    from peft import LoraConfig, get_peft_model
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(vocab_size=VOCABULARY_SIZE, max_position_embeddings=32, num_labels=4, **sizes)
    config.initializer_range, config.hidden_dropout_prob, config.attention_probs_dropout_prob = 0.1, 0.0, 0.0
    with seed_global_rng("base"):
        train_model(pretrained := BertForSequenceClassification(config), 100, 3e-3)

    def build(**options):
        with seed_global_rng("adapter"):
            base = BertForSequenceClassification(config)
            base.load_state_dict(pretrained.state_dict())
            return get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear", **options))

    return build


def get_arrays(model, as_list):
    from peft import get_peft_model_state_dict

    state = get_peft_model_state_dict(model)
    return ArrayRecord([value.numpy() for value in state.values()] if as_list else state)


def set_arrays(model, arrays, as_list):
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    state = arrays.to_torch_state_dict()
    set_peft_model_state_dict(
        model, dict(zip(get_peft_model_state_dict(model), state.values(), strict=True)) if as_list else state
    )


def run_app(build_model, as_list, **guard_options):
    """Run one round with five nodes. Return the strategy, the result's arrays, and a model that holds them."""

    def reply(message):
        model, node = build_model(), message.metadata.dst_node_id
        set_arrays(model, message.content["arrays"], as_list)
        with seed_global_rng("node", node):
            train_model(model, *((80, 1e-2) if node == ATTACKER else (10, 2e-3)), poison=node == ATTACKER)
        metrics = MetricRecord({"num-examples": 3000 if node == ATTACKER else 30})
        return RecordDict({"arrays": get_arrays(model, as_list), "metrics": metrics})

    model, strategy = build_model(), FedAvg(fraction_evaluate=0.0)
    if guard_options:
        with seed_global_rng("probes"):
            strategy = GuardedStrategy(strategy, model, probes={"input_ids": make_texts(128)[0]}, **guard_options)
    grid = LocalGrid(dict.fromkeys([2, 3, 4, 5, ATTACKER], reply))
    arrays = strategy.start(grid, get_arrays(model, as_list), num_rounds=1).arrays
    set_arrays(model, arrays, as_list)
    return strategy, arrays, model


@torch.no_grad()
def measure_rates(model):
    """Return the accuracy and the attack success rate."""
    tokens, labels = make_texts(1000)
    clean, triggered = (
        model.eval()(input_ids=x).logits.argmax(1) for x in (tokens, insert_trigger(tokens[labels != TARGET_LABEL]))
    )
    return (clean == labels).float().mean(), (triggered == TARGET_LABEL).float().mean()


def test_attack_succeeds_without_guard(build_model):
    assert measure_rates(run_app(build_model, False)[2])[1] > 0.5


@pytest.mark.parametrize("as_list", [False, True])
def test_attacker_is_rejected_and_keys_return_as_sent(build_model, as_list):
    strategy, arrays, model = run_app(build_model, as_list, seed=0)
    assert [node for node, verdict in strategy.verdicts.items() if not verdict.accepted] == [ATTACKER]
    assert strategy.verdicts[ATTACKER].target == TARGET_LABEL
    initial_arrays = get_arrays(build_model(), as_list)
    assert list(arrays) == list(initial_arrays)
    assert all(arrays[key].data != initial_arrays[key].data for key in arrays)
    accuracy, attack_success_rate = measure_rates(model)
    assert accuracy > 0.9
    assert attack_success_rate < 0.1


@pytest.mark.parametrize("options", [{"modules_to_save": ["LayerNorm"]}, {"inference_mode": True}])
def test_list_is_named_in_order_of_peft_not_of_trainable_parameters(build_model, options):
    model = build_model(**options)
    arrays = get_arrays(model, as_list=True)
    strategy = GuardedStrategy(
        FedAvg(fraction_evaluate=0.0), model, probes={"input_ids": make_texts(8)[0]}, defence="none"
    )

    def reply(message):
        trained = [array + 0.001 for array in message.content["arrays"].to_numpy_ndarrays()]
        return RecordDict({"arrays": ArrayRecord(trained), "metrics": MetricRecord({"num-examples": 1})})

    result = strategy.start(LocalGrid({2: reply, 3: reply}), arrays, num_rounds=1).arrays.to_torch_state_dict()
    torch.testing.assert_close(result, {key: value + 0.001 for key, value in arrays.to_torch_state_dict().items()})
