import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from qpnet.network.architecture import Architecture
from qpnet.network.distance import WINOGRAD_PROTOTYPES, distance_maps, nearest, similarity
from qpnet.network.head import allowed_positions, class_logits, last_layer
from qpnet.training.losses import prototype_loss


def architecture(**changes):
    sizes = {"backbone": "resnet18", "stride": 16, "image_size": 224, "classes": 3, "per_class": 10, "shape": (3, 3)}
    return Architecture(**sizes | {"depth": 8, "kernel": 2, "scaled": True, "masked": False} | changes)


def plain_distances(latent, prototypes):
    height, width = prototypes.shape[1:3]
    result = np.zeros((len(latent), latent.shape[1] - height + 1, latent.shape[2] - width + 1, len(prototypes)))
    for image, i, j, prototype in np.ndindex(result.shape):
        result[image, i, j, prototype] = (
            (latent[image, i : i + height, j : j + width] - prototypes[prototype]) ** 2
        ).sum()
    return result


@pytest.mark.parametrize(
    ("height", "count", "shape"),
    [(5, 4, shape) for shape in [(1, 1), (3, 3), (2, 4), (5, 1), (5, 6)]]
    + [(height, WINOGRAD_PROTOTYPES, shape) for height, shape in [(6, (3, 3)), (5, (3, 2)), (3, (3, 6))]],
)
def test_the_distance_equals_a_plain_loop(height, count, shape):
    rng = np.random.default_rng(0)
    latent, prototypes = rng.random((2, height, 6, 7), np.float32), rng.random((count, *shape, 7), np.float32)
    expected = plain_distances(latent, prototypes)
    np.testing.assert_allclose(jax.jit(distance_maps)(latent, prototypes), expected, rtol=1e-4, atol=1e-5)
    distances, positions = nearest(latent, prototypes)
    np.testing.assert_allclose(distances, expected.min((1, 2)), rtol=1e-5)
    np.testing.assert_array_equal(positions, expected.reshape(2, -1, count).argmin(1))


@pytest.mark.parametrize(("images", "count", "group_bytes"), [(2, 3, 10**7), (18, 6, 6000)])
def test_the_gradient_equals_that_of_subtracting_everywhere(images, count, group_bytes, monkeypatch):
    monkeypatch.setattr("qpnet.network.distance.GROUP_BYTES", group_bytes)  # The second goes in groups of 3 and 2.
    rng = np.random.default_rng(1)
    both = rng.random((images, 4, 5, 6), np.float32), rng.random((count, 2, 3, 6), np.float32)
    weights = rng.random((images, count), np.float32)

    def plain(latent, prototypes):
        patches = [latent[:, None, i : i + 2, j : j + 3] for i, j in np.ndindex(3, 3)]
        return jnp.stack([((patch - prototypes[None]) ** 2).sum((2, 3, 4)) for patch in patches]).min(0)

    fast, slow = (
        jax.jit(jax.value_and_grad(lambda *x, f=f: (f(*x) * weights).sum(), (0, 1)))(*both)
        for f in (lambda *x: nearest(*x)[0], plain)
    )
    chex.assert_trees_all_close(fast, slow, atol=1e-5)


def test_a_patch_is_at_distance_zero_from_itself_even_when_deep():
    latent = np.random.default_rng(2).random((1, 6, 6, 512), np.float32)
    distances, positions = nearest(latent, latent[:, 2:5, 1:4])
    assert (distances[0, 0], positions[0, 0]) == (0, 2 * 4 + 1)
    assert similarity(distances)[0, 0] == pytest.approx(np.log(1e4), rel=1e-5)


def test_the_search_asks_accelerators_for_full_precision():
    program = nearest.lower(np.zeros((1, 4, 4, 8), np.float32), np.zeros((2, 2, 2, 8), np.float32)).as_text()
    products = re.findall(r"dot_general.*", program)
    assert products
    assert all("HIGHEST" in product for product in products)


def test_the_search_keeps_to_the_allowed_positions():
    latent = np.random.default_rng(3).random((1, 3, 3, 4), np.float32)
    assert nearest(latent, latent[:, :2, :2], np.array([[False, False, True, False]]))[1][0, 0] == 2


def test_the_papers_worked_example_gives_its_logits():
    scores = [
        [2.8001, 2.8001, 2.8001, 3.2050, 2.8001, 1.9548, 2.4170, 8.7579, 7.3285, 3.2050],
        [0.7889, 1.7505, 0.7889, 0.7889, 1.7363, 0.8233, 0.7889, 0.7889, 0.7889, 1.0701],
        [1.9261, 1.0942, 0.9336, 0.9524, 1.0003, 1.1130, 0.9112, 1.0463, 1.1354, 1.0233],
    ]
    logits = class_logits(np.reshape(scores, (1, 30)), last_layer(architecture(), 0.0))
    np.testing.assert_allclose(logits[0], [38.0688, 10.1137, 11.1361], atol=5e-4)


@pytest.mark.parametrize("c", [0.5, 1.0])
def test_a_fixed_negative_weight_only_sharpens_the_logits(c):
    scores = np.random.default_rng(4).random((20, 30), np.float32)
    plain, negative = (class_logits(scores, last_layer(architecture(), weight)) for weight in (0.0, -c))
    np.testing.assert_allclose(jax.nn.softmax(negative), jax.nn.softmax((1 + c) * plain), atol=1e-5)


def test_the_loss_is_eq_3_and_4_and_ignores_an_images_own_prototype():
    distances, owners = np.float32([[0.0, 0.5, 0.2, 0.9]]), np.array([0, 0, 1, 1])
    last, score = np.float32(np.eye(2)[owners]), lambda d: np.log((d + 1) / (d + 1e-4))

    def loss(related, separation=0.0):
        return prototype_loss(distances, np.array([0]), owners, last, 0.7, separation, np.array([related]))[0][0]

    other = score(0.2) + score(0.9)
    assert loss([False] * 4) == pytest.approx(np.log1p(np.exp(other - score(0.0) - score(0.5))), abs=1e-5)
    expected = np.log1p(np.exp(other - 2 * score(0.5))) + 0.7 * 0.5
    assert loss([True, False, False, False]) == pytest.approx(expected, rel=1e-5)
    assert loss([True, False, False, False], 0.08) == pytest.approx(expected - 0.08 * 0.2, rel=1e-5)


def test_a_mask_allows_the_patches_centred_in_it_or_else_those_that_cover_it():
    sizes, masks = architecture(), np.zeros((2, 224, 224), bool)
    masks[0, :, :100] = True
    masks[1, 2:5, 2:5] = True
    allowed = np.asarray(allowed_positions(sizes, masks)).reshape(2, *sizes.grid)
    np.testing.assert_array_equal(allowed[0], np.tile(sizes.centres(1) < 100, (sizes.grid[0], 1)))
    assert np.flatnonzero(allowed[1]).tolist() == [0]
