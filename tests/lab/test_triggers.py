from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedward import FedwardError
from fedward.core.seeding import make_generator
from fedward.data.dataset import Dataset, Examples
from fedward.data.kinds import Corpus
from fedward.data.load import load_dataset
from fedward.lab.experiment_file import read_experiment
from fedward.lab.simulation.context import get_context
from fedward.lab.simulation.tasks import train_client
from fedward.lab.triggers import IMAGE_TRIGGERS, TRIGGERS
from fedward.lab.triggers.base import TriggerContext
from fedward.lab.triggers.blend import Blend
from fedward.lab.triggers.edge import Edge
from fedward.lab.triggers.paired import PairComponentTrigger
from fedward.lab.triggers.patch import Patch
from fedward.lab.triggers.pixel import Pixel
from fedward.lab.triggers.semantic import Semantic
from fedward.lab.triggers.sine import Sine
from fedward.lab.triggers.warp import Warp

load_cached_dataset = cache(load_dataset)


def make_noise_dataset(shape=(1, 12, 12), size=80):
    x = torch.randint(256, (2 * size, *shape), generator=make_generator("noise"), dtype=torch.uint8)
    examples = Examples(x, torch.arange(2 * size) % 2)
    return Dataset(examples[:size], examples[size:], ("a", "b"), (0.5,), (0.25,))


def make_context(dataset, seed=0):
    return TriggerContext(dataset, seed, make_generator("scene"), {})


def get_changed_pixels(trigger):
    return {
        tuple(point)
        for point in trigger.stamp(torch.zeros(1, 1, 12, 12), make_context(make_noise_dataset()))[0, 0]
        .nonzero()
        .tolist()
    }


def to_byte_set(images):
    return {
        (image if image.dtype == torch.uint8 else (255 * image).round().byte()).numpy().tobytes() for image in images
    }


@pytest.mark.parametrize("name", IMAGE_TRIGGERS)
@given(channels=st.sampled_from([1, 3]), height=st.integers(8, 20), width=st.integers(8, 20))
def test_stamp_returns_new_valid_image(name, channels, height, width):
    dataset, trigger = make_noise_dataset((channels, height, width)), TRIGGERS.load(name)()
    pixels = dataset.train.x[:5] / 255
    for stamp in (trigger.stamp, trigger.stamp_tests):
        stamped = stamp(pixels, make_context(dataset))
        assert (stamped.shape, stamped.dtype) == (pixels.shape, pixels.dtype)
        assert 0 <= stamped.min() <= stamped.max() <= 1
        assert not stamped.equal(pixels)
        assert pixels.equal(dataset.train.x[:5] / 255)


@pytest.mark.parametrize(
    ("trigger", "points"),
    [
        (Pixel(), {(0, 2), (1, 1), (2, 0), (2, 1), (2, 2)}),
        (Patch(size=2), {(10, 10), (10, 11), (11, 10), (11, 11)}),
        (Patch(size=1, shape="top-right"), {(0, 11)}),
        (Patch(size=2, shape="centre"), {(5, 5), (5, 6), (6, 5), (6, 6)}),
        (Patch(size=1, shape="both"), {(0, 0), (11, 11)}),
        (Patch(size=1, shape="top-centre-left"), {(0, 4)}),
        (Patch(size=2, shape="cross"), {(5, 5), (5, 7), (6, 6), (7, 5), (7, 7)}),
        (Patch(size=2, shape="twin-lines"), {(row, column) for row in (0, 2) for column in (3, 4, 7, 8)}),
    ],
)
def test_patch_positions_match_papers(trigger, points):
    assert get_changed_pixels(trigger) == points


def test_blend_uses_one_pattern_per_seed():
    ends = torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).expand(2, 1, 12, 12)
    (black, white), (again, _), (other, _) = (
        Blend().stamp(ends, make_context(make_noise_dataset(), seed)) for seed in (0, 0, 1)
    )
    torch.testing.assert_close(white - black, torch.full_like(black, 0.7))
    assert 0.9 < make_noise_dataset().normalise(black / 0.3).abs().max() <= 1
    assert black.equal(again)
    assert not black.equal(other)


def test_sine_adds_wave_to_each_row():
    stamped = Sine(amplitude=0.25, frequency=2).stamp(torch.full((1, 1, 2, 8), 0.5), make_context(make_noise_dataset()))
    torch.testing.assert_close(stamped[0, 0], torch.tensor([0.5, 0.75, 0.5, 0.25]).repeat(2, 2))


def test_warp_applies_one_smooth_displacement_field_per_seed():
    # Bilinear sampling is exact on a ramp, so the output holds the coordinates that were sampled.
    ramps = torch.stack(torch.meshgrid(torch.arange(33.0), torch.arange(33.0), indexing="ij")).expand(2, 2, 33, 33)
    (field, repeated), (other_seed, _) = (
        32 * Warp(strength=2, grid_size=4).stamp(ramps / 32, make_context(make_noise_dataset(), seed)) - ramps
        for seed in (0, 1)
    )
    assert field.equal(repeated)
    assert not field.equal(other_seed)
    assert 0.6 < field.abs().mean() < 1.1
    assert field.diff().abs().mean() < 0.2


def test_semantic_excludes_darkest_images_from_shards():
    context = get_context(read_experiment("tiny", ["attack.trigger=semantic", "data.train_size=null"]))
    train, scene, trigger = context.dataset.train, context.make_trigger_context(), context.trigger
    withheld, held = trigger.withheld(scene), torch.cat([*context.shards, context.server_rows])
    assert train.y[withheld].tolist() == [1] * 38
    assert sorted([*withheld.tolist(), *held.tolist()]) == list(range(len(train)))
    assert train.x[withheld].sum((1, 2, 3)).max() <= train.x[held[train.y[held] == 1]].sum((1, 2, 3)).min()
    attack, test = (to_byte_set(stamp(train.x[:500] / 255, scene)) for stamp in (trigger.stamp, trigger.stamp_tests))
    assert (len(attack), len(test)) == (30, 8)
    assert attack | test == to_byte_set(train.x[withheld])


def test_edge_uses_negatives_of_each_split():
    dataset = make_noise_dataset()
    for stamp, split in ((Edge().stamp, dataset.train), (Edge().stamp_tests, dataset.test)):
        assert to_byte_set(1 - stamp(split.x / 255, make_context(dataset))) <= to_byte_set(split.x[split.y == 1])


def test_custom_images_are_resized_and_split(tmp_path):
    for shade in range(10):
        Image.new("RGB", (20, 30), (shade,) * 3).save(tmp_path / f"{shade}.png")
    attack, test = Edge(path=tmp_path).load_images(make_context(make_noise_dataset()))
    assert (attack.shape, test.shape) == ((8, 1, 12, 12), (2, 1, 12, 12))
    assert torch.cat([attack, test]).unique().tolist() == list(range(10))


def test_custom_semantic_images_are_excluded_from_shards(tmp_path):
    dataset = make_noise_dataset()
    np.savez(tmp_path / "own.npz", x_train=dataset.train.x[[3, 8]].numpy(), x_test=dataset.train.x[[20]].numpy())
    assert Semantic(path=tmp_path / "own.npz").withheld(make_context(dataset)).tolist() == [3, 8, 20]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["attack.trigger=patch", "trigger.size=29"], "does not fit"),
        (["attack.trigger=edge", "trigger.path=no/such.npz"], "does not exist"),
        (["attack.trigger=edge", "trigger.source=10"], "too few images of label 10"),
        (["attack.trigger=edge", "attack.target=1"], "already have the label 1"),
        (["attack.trigger=semantic", "trigger.subset=wall"], "needs CIFAR-10"),
        (["attack.trigger=semantic", "trigger.subset=wall", "trigger.path=cars"], "not both"),
    ],
)
def test_invalid_trigger_raises(changes, message):
    def run_attack(experiment):
        context = get_context(experiment)
        train_client(experiment, 2, context.attackers[0], context.make_model().state_dict(), {})

    with pytest.raises(FedwardError, match=message):
        run_attack(read_experiment("tiny", changes))


@pytest.mark.parametrize(("subset", "sizes", "dominant_channel"), [("wall", [7, 5], 0), ("green-cars", [25, 5], 1)])
@pytest.mark.slow
def test_car_subsets_are_found_and_shuffled_dataset_raises(real_data, subset, sizes, dominant_channel):
    cifar, trigger = load_cached_dataset("cifar10", real_data), Semantic(subset=subset)
    scene = make_context(cifar)
    assert [len(split) for split in trigger.load_images(scene)] == sizes
    assert all(split.float().mean((0, 2, 3)).argmax() == dominant_channel for split in trigger.load_images(scene))
    assert cifar.train.y[trigger.withheld(scene)].tolist() == [1] * sum(sizes)
    assert len(to_byte_set(trigger.stamp_tests(cifar.test.x[:100] / 255, scene))) > 50
    cars = cifar.train[cifar.train.y == 1]
    with pytest.raises(FedwardError, match="original order"):
        trigger.withheld(make_context(replace(cifar, train=cars[torch.arange(5000).roll(1000)])))


@pytest.mark.slow
def test_southwest_images_keep_their_splits(real_data):
    attack, test = Edge(path=real_data / "southwest.npz").load_images(make_context(make_noise_dataset((3, 32, 32))))
    assert (len(attack), len(test)) == (784, 196)
    assert np.array_equal(attack.permute(0, 2, 3, 1), np.load(real_data / "southwest.npz")["x_train"])


def test_trigger_of_one_component_keeps_its_overrides():
    class Overriding(Pixel):
        def stamp_tests(self, pixels, scene):
            return torch.full_like(pixels, 0.25)

        def with_decoys(self, pixels, scene):
            return torch.full_like(pixels, 0.5)

        def check(self, target, scene):
            raise FedwardError(f"invalid target {target}")

        def withheld(self, scene):
            return torch.tensor([1])

    labels, images = np.arange(4) % 2, make_noise_dataset().train.x[:4]
    dataset = Corpus(["a b"] * 4, labels, ("a", "b"), labels == 1, images).encode(4, None)
    trigger, rows = PairComponentTrigger(trigger=Overriding()), dataset.raw(dataset.train.x)
    scene = make_context(dataset)
    for method, expected in ((trigger.stamp_tests, 0.25), (trigger.with_decoys, 0.5)):
        assert dataset.images(method(rows, scene)).unique().tolist() == [expected]
        assert dataset.tokens(method(rows, scene)).equal(dataset.tokens(rows))
    assert trigger.withheld(scene).tolist() == [1]
    with pytest.raises(FedwardError, match="invalid target 0"):
        trigger.check(0, scene)
