from collections import deque
from dataclasses import replace

import chex
import jax
import numpy as np
import pytest

from qpnet.api.stages import NetworkStages
from qpnet.data.settings import DataSettings
from qpnet.settings import Settings
from qpnet.training import loop, step
from qpnet.training.augment import augment, draw_changes
from qpnet.training.devices import Devices
from qpnet.training.encoder import padded
from qpnet.training.projection import nearest_own
from qpnet.training.recipes import RECIPES, Epoch, resolve
from qpnet.training.survey import survey, survey_batch
from qpnet.training.views import AT_ONCE, open_views


@pytest.fixture(scope="module")
def stages(small, tmp_path_factory):
    return NetworkStages(Settings(**small), Devices.find("float32"), tmp_path_factory.mktemp("stages"))


def stepped(stages, stage, **changes):
    job = replace(stages.job, epochs=[Epoch(stage, "anchored", 3, 0, 1)], **changes)
    state = loop.ready(job, job.epochs[0], stages.state, fresh=True)
    return jax.device_get(deque(loop.steps(job, 0, state), 1)[0])


def test_a_batch_taken_in_uneven_parts_gives_the_same_step(stages):
    recipe = replace(stages.job.recipe, optimizer="sgd")
    whole, parts = (stepped(stages, "backbone", accumulate=n, recipe=recipe) for n in (1, 3))
    assert whole.totals[2] == parts.totals[2] == 3 * 16
    chex.assert_trees_all_close(whole.weights, parts.weights, atol=2e-5)
    moved = {
        name: not np.array_equal(layer["kernel"], stages.job.backbone[name]["kernel"])
        for name, layer in whole.weights["backbone"].items()
    }
    assert moved == {"features.0": False, "features.3": True, "features.6": True}
    np.testing.assert_array_equal(whole.weights["last"], stages.state.weights["last"])


def test_a_cpu_takes_large_maps_in_parts_with_the_same_step(stages, monkeypatch):
    recipe, epoch = replace(stages.job.recipe, optimizer="sgd"), Epoch("frozen", "anchored", 3, 0, 1)
    assert stages.job.parts(epoch) == 1
    whole = stepped(stages, "frozen", recipe=recipe)
    monkeypatch.setattr("qpnet.training.job.PART_BYTES", 5 * 4 * stages.job.inputs.maps_at(np.arange(1)).size)
    assert stages.job.parts(epoch) == (4 if stages.devices.single_cpu else 1)
    chex.assert_trees_all_close(whole.weights, stepped(stages, "frozen", recipe=recipe).weights, atol=2e-5)


def test_a_cpu_trains_the_backbone_on_a_few_images_at_a_time(stages):
    epoch, large = Epoch("backbone", "anchored", 3, 0, 1), replace(stages.job.architecture, image_size=224)
    assert stages.job.parts(epoch) == 1
    assert replace(stages.job, architecture=large).parts(epoch) == (4 if stages.devices.single_cpu else 1)


def test_a_sweep_gives_each_image_the_same_answer_in_any_company(stages):
    job, rows = stages.job, np.arange(37)
    together = survey(job.architecture, stages.state.weights, job.inputs, rows)
    for some in rows[:1], rows[30:35]:
        alone = survey(job.architecture, stages.state.weights, job.inputs, some)
        chex.assert_trees_all_equal(alone, jax.tree.map(lambda column, some=some: column[some], together))
    plain = jax.jit(survey_batch, static_argnums=0)(
        job.architecture, stages.state.weights, {"maps": job.inputs.maps_at(rows)}
    )
    np.testing.assert_allclose(together.distances, plain.distances, atol=1e-5)


def test_few_images_are_trained_on_as_views_that_keep_their_labels(stages):
    job = replace(stages.job, views=open_views(stages.job, stages.settings))
    frozen, rng, rows = Epoch("frozen", "anchored", 3, 0, 1), np.random.default_rng(0), np.repeat(job.train[-6:], 20)
    places = job.step_rows(frozen, rows, rng)
    assert len(np.unique(places)) > 6 * 6
    views, originals = (
        each.reshape(len(each), -1) for each in (job.views.pixels[places], job.dataset.pixels[job.train])
    )
    own = np.searchsorted(job.train, rows)
    assert (views != originals[own]).any(1).all()
    changes = draw_changes(np.random.default_rng(0), len(padded(np.arange(len(job.views.pixels)), AT_ONCE)), 0.0)
    np.testing.assert_allclose(
        job.views.pixels[places], augment(job.dataset.pixels[rows], None, changes[places])[0], atol=0.51
    )
    assert not np.allclose(stepped(stages, "frozen", views=job.views).totals, stepped(stages, "frozen").totals)
    np.testing.assert_array_equal(job.step_rows(replace(frozen, stage="backbone"), rows, rng), rows)


def test_views_are_left_out_where_images_are_many_or_large_or_the_recipe_is_the_papers(stages, monkeypatch):
    job = stages.job
    assert open_views(replace(job, recipe=RECIPES["paper"]), stages.settings) is None
    assert open_views(replace(job, architecture=replace(job.architecture, image_size=2048)), stages.settings) is None
    monkeypatch.setattr("qpnet.training.views.FEW_IMAGES", 5)
    assert open_views(job, stages.settings) is None


def test_decay_shrinks_the_added_kernels_of_small_data_alone(stages):
    assert [resolve("frozen", stages.settings, count).decay > 0 for count in (199, 200)] == [True, False]
    assert resolve("paper", stages.settings, 20).decay == 0

    def size(decay):
        recipe = replace(stages.job.recipe, optimizer="sgd", decay=decay)
        return np.square(stepped(stages, "frozen", recipe=recipe).weights["added"]["first"]["kernel"]).sum()

    assert size(0.5) < 0.995 * size(0.0)


def test_fine_tuning_keeps_the_sum_of_each_filter(stages):
    before = stages.job.backbone["features.6"]["kernel"]
    change = stepped(stages, "backbone").weights["backbone"]["features.6"]["kernel"] - before
    assert np.abs(change.sum((0, 1, 2))).max() < 1e-3 * np.abs(change).sum((0, 1, 2)).max()


def test_steps_and_epochs_share_one_compilation(stages, monkeypatch):
    chex.clear_trace_counter()
    once = jax.jit(chex.assert_max_traces(step.train_step, n=1), static_argnums=0, out_shardings=stages.devices.whole)
    monkeypatch.setattr(loop, "compiled_step", lambda _: once)
    job = replace(stages.job, epochs=[Epoch("frozen", "anchored", 3, index, 2, yields_model=True) for index in (0, 1)])
    assert len(deque(loop.train(job, loop.Progress(stages.state, 0, 0, [])), 1)[0].history) == 2


def test_projection_picks_the_nearest_patch_of_the_prototypes_own_class(stages):
    job, rng = replace(stages.job, recipe=replace(stages.job.recipe, literal=True)), np.random.default_rng(0)
    drifted = stages.state.weights["prototypes"] + np.float32(
        0.05 * rng.standard_normal(stages.state.weights["prototypes"].shape)
    )
    state = stages.state._replace(weights=stages.state.weights | {"prototypes": drifted})
    seen = survey(job.architecture, state.weights, job.inputs, job.train)
    nearest = np.where(job.dataset.labels[job.train, None] == job.architecture.owners, seen.distances, np.inf).argmin(0)
    anchors = loop.project(job, state, job.inputs).anchors
    np.testing.assert_array_equal(anchors["rows"], job.train[nearest])
    np.testing.assert_array_equal(anchors["positions"], seen.positions[nearest, np.arange(len(nearest))])


def test_maps_too_large_for_the_cache_are_recomputed_to_the_same_values(stages, tmp_path, capsys):
    cached = stages.job.inputs
    live = cached.through(cached.encoder).cached("key", DataSettings(cache_dir=str(tmp_path), cache_gb=1e-5))
    assert "recomputed" in capsys.readouterr().err
    rows = np.array([5, 2, 90])
    np.testing.assert_array_equal(live.maps_at(rows), cached.maps_at(rows))


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_and_the_projection_lower_for_accelerators(stages, platform, monkeypatch):
    calls = []
    monkeypatch.setattr(loop, "compiled_step", lambda _: lambda *arguments: calls.append(arguments) or arguments[1])
    stepped(stages, "backbone")
    program, *arguments = calls[0]
    program = replace(program, backbone=program.backbone.clone(dtype=jax.numpy.bfloat16, for_cpu=False))
    batch = {"maps": stages.job.inputs.maps_at(np.arange(4)), "labels": np.zeros(4, np.int32)}

    def lowered(function, static, *arguments):
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        return jax.export.export(jax.jit(function, static_argnums=0), platforms=[platform])(
            static, *shapes
        ).mlir_module()

    assert "bf16" in lowered(step.train_step, program, *arguments)
    assert "HIGHEST" in lowered(nearest_own, program.architecture, stages.state.weights, batch)
