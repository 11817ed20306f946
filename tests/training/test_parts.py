import itertools
from dataclasses import replace

import numpy as np
import pytest
from scipy.ndimage import affine_transform

from qpnet.network.catalogue import VARIANTS
from qpnet.training import loop
from qpnet.training.augment import BRIGHTNESS, CONTRAST, DRAWS, GAMMA, ROTATION, SHIFT, ZOOM, augment
from qpnet.training.bound import check_theorem
from qpnet.training.calibration import fit_familiarity, fit_temperature, log_softmax, strangeness
from qpnet.training.last_layer import tune_last_layer
from qpnet.training.projection import Candidates, choose, one_to_one
from qpnet.training.recipes import RECIPES, plan, resolve
from qpnet.training.sampling import Sampler
from qpnet.training.settings import NetworkSettings


@pytest.mark.parametrize("seed", range(20))
def test_projection_finds_the_cheapest_assignment_to_different_patients(seed):
    rng = np.random.default_rng(seed)
    costs, kin = rng.random((9, 3)) + rng.random((9, 1)), rng.permutation(np.arange(9) % rng.integers(3, 8))
    picked = one_to_one(costs, kin)
    fair = (rows for rows in itertools.permutations(range(9), 3) if len(set(kin[list(rows)])) == 3)
    assert len(set(kin[picked])) == 3
    assert costs[picked, range(3)].sum() == pytest.approx(min(costs[rows, range(3)].sum() for rows in fair))


def test_the_papers_plain_argmin_may_repeat_but_never_leaves_the_class():
    candidates = Candidates(np.array([[0.1, 0.1], [0.5, 0.5], [9.0, 9.0]]), np.array([[1, 2], [3, 4], [5, 6]]))
    rows, positions = choose(candidates, np.arange(3), np.array([0, 0, 1]), None)
    assert (rows.tolist(), positions.tolist()) == ([0, 0, 2, 2], [1, 2, 5, 6])


def test_sampling_balances_the_classes_and_skips_no_image():
    sampler = Sampler([np.arange(3), np.arange(3, 23)], seed=0)
    drawn = np.concatenate([sampler.rows(step, 5) for step in range(8)])
    assert sorted(drawn[drawn >= 3]) == list(range(3, 23))
    np.testing.assert_array_equal(Sampler(sampler.strata, 0).rows(6, 5), drawn[30:35])


@pytest.mark.parametrize(
    ("recipe", "model", "epochs", "anchor"), list(itertools.product(RECIPES, VARIANTS, (1, 7), (True, False)))
)
def test_every_plan_ends_each_stage_on_a_model_with_real_patches(recipe, model, epochs, anchor):
    recipe = RECIPES[recipe]
    counts = {
        "frozen_epochs": min(recipe.frozen_epochs, epochs),
        "backbone_epochs": min(recipe.backbone_epochs, epochs),
    }
    for epoch in plan(replace(recipe, anchor=anchor and recipe.anchor, **counts), VARIANTS[model], 100, 32):
        assert epoch.yields_model or epoch.stage == "warm" or epoch.index < epoch.count - 1
        assert not (epoch.yields_model and epoch.prototypes == "free" and not epoch.projects)


def test_a_stage_stops_when_its_models_stop_improving():
    def history(*losses):
        line = {"model": True, "stage": "frozen"}
        return [line | {"epoch": n, "validation_loss": value} for n, value in enumerate(losses, 1)]

    assert loop.exhausted(history(0.5, 0.1, 0.2, 0.2), patience=2)
    assert not loop.exhausted(history(0.5, 0.1, 0.2), patience=2)
    assert loop.best(history(0.5, 0.1, 0.2))["epoch"] == 2


def logits_of(distances):
    return np.log((distances**2 + 1) / (distances**2 + 1e-4)).reshape(1, 2, 3).sum(2)


@pytest.mark.parametrize("seed", range(25))
def test_the_theorems_bound_holds_for_the_worst_moves_that_meet_its_conditions(seed):
    rng, owners = np.random.default_rng(seed), np.repeat([0, 1], 3)
    delta = rng.uniform(0.1, 0.8)
    theta = min(np.sqrt(1 + delta) - 1, 1 - 1 / np.sqrt(2 - delta))
    before = np.append(rng.uniform(0.2, 1, 3) * np.sqrt(1 - delta), rng.uniform(1, 2, 3))
    moves = 0.999 * np.where(owners == 0, (np.sqrt(1 + delta) - 1) * before, theta * before - 0.01)
    after = before + np.where(owners == 0, moves, -moves)  # Own prototypes go straight away, others straight closer.

    def check(moves):
        return check_theorem(before[None] ** 2, moves, owners, np.array([0]), logits_of(before), logits_of(after))

    found = check(moves)
    assert found["meeting"] == 1
    assert 0 < found["change"] <= found["bound"] <= 3 * np.log((1 + delta) * (2 - delta)) + 1e-9
    assert (check(moves * 30)["meeting"], check(moves * 30)["bound"]) == (0, None)


def test_the_temperature_undoes_overconfidence():
    rng = np.random.default_rng(0)
    logits = 2 * rng.standard_normal((4000, 3))
    labels = (np.exp(log_softmax(logits)).cumsum(1) > rng.random((4000, 1))).argmax(1)
    assert fit_temperature(5 * logits, labels) == pytest.approx(5, rel=0.1)


def test_a_few_right_answers_do_not_make_a_model_certain():
    logits = np.array([[4.0, 0], [0, 4.0]] * 4)
    assert np.exp(log_softmax(logits / fit_temperature(logits, np.array([0, 1] * 4)))).max() < 0.95


def test_only_what_lies_far_from_training_is_unfamiliar():
    train, validation, test = np.random.default_rng(0).standard_normal((3, 300, 12)) * np.geomspace(1, 5, 12)
    familiarity = fit_familiarity(train, validation)
    assert (strangeness(familiarity, test) > 1).mean() <= 0.01
    assert (strangeness(familiarity, test + 15 * np.eye(12)[0]) > 1).all()


def test_tuning_the_last_layer_silences_a_misleading_prototype():
    labels, owners = np.arange(200) % 2, np.array([0, 0, 1, 1])
    scores = np.float32(np.stack([labels == 0, labels == 1, labels == 1, labels == 1], 1))
    last = tune_last_layer(np.float32(np.where(np.eye(2)[owners], 1, -0.5)), scores, labels, owners)
    assert last[1, 0] - last[1, 1] < 0.5  # It began at 1.5.
    assert ((scores @ last).argmax(1) == labels).all()


def test_augmentation_moves_a_mask_with_its_image_and_zeros_change_nothing():
    masks = np.zeros((2, 32, 32), bool)
    masks[:, 4:14, 18:28] = True
    pixels = np.uint8(200) * masks[..., None]
    images, moved = map(np.asarray, augment(pixels, masks, np.float32([np.zeros(DRAWS), np.full(DRAWS, 0.9)])))
    np.testing.assert_allclose(images[0], pixels[0], atol=0.01)
    assert (moved[1] != masks[1]).sum() > 20
    np.testing.assert_array_equal(images[1, ..., 0] > 40, moved[1])


def test_augmentation_equals_scipys_bilinear_transform():
    rng = np.random.default_rng(0)
    pixels, changes = rng.integers(256, size=(4, 20, 20, 3), dtype=np.uint8), np.float32(rng.uniform(-3, 3, (4, DRAWS)))
    for image, c, result in zip(pixels, changes, augment(pixels, None, changes)[0], strict=True):
        lit = ((image / 255) ** np.exp(c[5] * GAMMA) - 0.5) * (1 + c[6] * CONTRAST) + 0.5 + c[7] * BRIGHTNESS
        cos, sin = np.cos(c[0] * ROTATION), np.sin(c[0] * ROTATION)
        matrix = np.diag(np.exp(c[1:3] * ZOOM)) @ [[cos, -sin], [sin, cos]]
        offset = 9.5 + c[3:5] * SHIFT * 20 - matrix @ [9.5, 9.5]
        for channel in range(3):
            expected = affine_transform(
                lit[..., channel].clip(0, 1) * 255, matrix, offset, order=1, mode="grid-constant"
            )
            np.testing.assert_allclose(result[..., channel], expected, atol=0.01)


@pytest.mark.parametrize(
    ("options", "kernel"),
    [
        ({}, 2),
        ({"kernel": 1}, 1),
        ({"prototype_shape": "6x2"}, 2),
        ({"prototype_shape": "7x2"}, 1),
        ({"image_size": 32}, 1),
    ],
)
def test_stride_32_widens_the_first_added_layer_where_the_prototypes_still_fit(options, kernel):
    assert resolve("frozen", NetworkSettings(stride=32, **options), 500).kernel == kernel


def test_stride_32_has_its_own_defaults_which_yield_to_the_users_and_leave_the_paper_alone():
    recipe = resolve("frozen", NetworkSettings(stride=32), 500)
    assert (recipe.weights, recipe.dropout) == ("timm/resnet18.tv_in1k", 0.1)
    assert plan(recipe, VARIANTS["quasi"], 1000, 32)[0].steps == 1
    own = resolve("frozen", NetworkSettings(stride=32, weights="mine.safetensors", learning_rate=0.5), 20)
    assert (own.weights, own.learning_rate, own.dropout) == ("mine.safetensors", 0.5, 0.3)
    assert resolve("paper", NetworkSettings(stride=32), 500) == RECIPES["paper"]
    assert resolve("frozen", NetworkSettings(), 500) == RECIPES["frozen"]
