"""Shape buckets. The contract `test_jit_equals_eager` compares padded fits with unpadded ones."""

import jax
import numpy as np
import pytest

import vbjax as vb
from tests.support import assert_close
from vbjax.backend.buckets import choose_regression_buckets, round_up_size

SHORT_GIBBS = vb.Gibbs(draws=4, warmup=2, chains=1, thin=1)


def make_regression(period_count, term_count):
    X = np.random.default_rng(0).normal(size=(period_count, term_count))
    return vb.RegressionData(X[:, 0] + np.random.default_rng(1).normal(size=period_count), X)


def make_series(period_count, series_count):
    return vb.SeriesData(make_regression(period_count, series_count).X)


def make_spline_data(row_count, column_count):
    data = make_regression(row_count, column_count + 1)
    return vb.SplineData(data.y, vb.SplineDesign(data.X[:, 1:], smooth=data.X[:, 0]))


def test_round_up_size_gives_equal_steps_between_powers_of_two():
    assert [round_up_size(size, 4) for size in (1, 4, 5, 8, 9)] == [4, 4, 8, 8, 16]
    assert [round_up_size(size, 1, 4) for size in (3, 9, 64, 65, 113)] == [3, 10, 64, 80, 128]


def test_padding_at_most_doubles_the_cubic_cost_of_a_large_regression():
    for shape in np.random.default_rng(0).integers((200, 130), 5000, (500, 2)).tolist():
        ratios = np.array(list(choose_regression_buckets(*shape).values())) / shape
        assert ratios.min() >= 1
        assert ratios.max() ** 3 < 2


@pytest.mark.filterwarnings("ignore::vbjax.ConvergenceWarning")
@pytest.mark.parametrize(
    ("model", "other_model", "method", "make_data", "shapes"),
    [
        (
            vb.TVPRegression(),
            vb.TVPRegression(exempt=1),
            None,
            make_regression,
            [(250, 3), (140, 9)],
        ),
        (
            vb.KoopKorobilis(),
            vb.KoopKorobilis(exempt=1),
            None,
            make_regression,
            [(250, 3), (40, 9)],
        ),
        (vb.TVPVAR(1), vb.TVPVAR(2), None, make_series, [(100, 4), (60, 2)]),
        (vb.TrendFilter(), vb.TrendFilter(), SHORT_GIBBS, make_series, [(130, 1), (190, 1)]),
        (
            vb.DynamicShrinkageRegression(),
            vb.DynamicShrinkageRegression(),
            SHORT_GIBBS,
            make_regression,
            [(130, 2), (190, 4)],
        ),
        (vb.SplineRegression(), vb.SplineRegression(), None, make_spline_data, [(90, 1), (250, 3)]),
        (vb.GaussianMixture(2), vb.GaussianMixture(3), None, make_series, [(90, 1), (2500, 3)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_similar_problems_share_their_programs(
    model, other_model, method, make_data, shapes, compilations
):
    vb.fit(model, make_data(*shapes[0]), method=method)
    compilations.clear()
    vb.fit(other_model, make_data(*shapes[1]), method=method)
    assert not compilations


def test_padded_fit_has_the_shapes_and_values_of_a_traced_one():
    model, data = vb.KoopKorobilis(), make_regression(21, 3)
    padded = vb.fit(model, data)
    traced = jax.jit(vb.fit)(model, data)
    assert jax.tree.structure(padded) == jax.tree.structure(traced)
    for actual, expected in zip(*map(jax.tree.leaves, (padded, traced)), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_close(padded.state.mean, traced.state.mean)
    key = jax.random.key(0)
    assert_close(
        padded.posterior.sample(key, 3), jax.jit(lambda: traced.posterior.sample(key, 3))()
    )


def test_tvp_regression_compiles_only_its_loop_and_its_average_over_regimes(compilations):
    jax.clear_caches()
    vb.fit(vb.TVPRegression(), make_regression(30, 3))
    assert sorted(compilations) == ["jit(_average_given_selection)", "jit(_run_steps)"]
