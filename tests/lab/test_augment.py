import itertools

import torch
import torch.nn.functional as F

from fedward.lab.training.augmentation import augment_images

IMAGE = torch.arange(1, 61, dtype=torch.uint8).view(3, 4, 5)


def augment_copies(image=IMAGE, **settings):
    return augment_images(image.expand(200, -1, -1, -1), torch.Generator().manual_seed(0), **settings)


def get_distinct_images(images):
    return {tuple(image.flatten().tolist()) for image in images}


def test_default_only_scales_pixels():
    assert get_distinct_images(augment_copies()) == get_distinct_images([IMAGE / 255])


def test_crops_cover_all_windows_of_padded_image():
    padded = F.pad(IMAGE, (1, 1, 1, 1)) / 255
    windows = [padded[:, top : top + 4, left : left + 5] for top, left in itertools.product(range(3), repeat=2)]
    assert get_distinct_images(augment_copies(crop=1)) == get_distinct_images(windows)


def test_flips_are_horizontal():
    assert get_distinct_images(augment_copies(flip=True)) == get_distinct_images([IMAGE / 255, IMAGE.flip(2) / 255])


def test_jitter_respects_strength_and_pixel_range():
    grey = augment_copies(torch.full((3, 4, 5), 102, dtype=torch.uint8), jitter=0.5)
    assert 0.2 <= grey.min() < 0.22 < 0.58 < grey.max() <= 0.6
    assert augment_copies(IMAGE * 4, jitter=1).aminmax() == (0, 1)


def test_global_generator_is_unused():
    before = torch.get_rng_state()
    assert torch.equal(*(augment_copies(crop=2, flip=True, jitter=0.3) for _ in range(2)))
    assert torch.equal(torch.get_rng_state(), before)
