"""The contracts that every model satisfies."""

import pickle
from typing import ClassVar

import equinox as eqx
import jax
import numpy as np
import pytest

import vbjax as vb
from tests.contracts.case import fit_with_method
from tests.support import (
    assert_close,
)
from vbjax.posterior.marginals import Point, StudentT

batched_fit = jax.jit(jax.vmap(fit_with_method, (None, None, 0)))


def get_moments(fit):
    """Each output's mean and, where it has one, its sd."""
    return {
        name: [np.asarray(m.mean)] + ([] if isinstance(m, Point) else [np.asarray(m.sd)])
        for name, m in fit.posterior.marginals.items()
    }


def select_entries(case, values, positions):
    """Index every output along the named dimensions."""

    def take(array, dims):
        for axis, dim in enumerate(dims):
            array = array[(slice(None),) * axis + (positions.get(dim, slice(None)),)]
        return array

    return {name: [take(a, case.model.dims[name]) for a in values[name]] for name in values}


def stack_trees(items):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *items)


class AbstractContractSuite:
    """A model's `test_contracts.py` subclasses this as `TestContracts`, and sets `cases`."""

    cases: ClassVar[dict]

    def pytest_generate_tests(self, metafunc):
        metafunc.parametrize("case_name", list(self.cases), indirect=True, scope="class")

    @pytest.fixture(scope="class")
    @staticmethod
    def case_name(request):
        """Group the tests by case, so that its compiled programs can be released after them."""
        yield request.param
        jax.clear_caches()

    @pytest.fixture
    def case(self, request, case_name):
        case = self.cases[case_name]
        if reason := case.exempt.get(request.function.__name__):
            pytest.skip(f"exempt: {reason}")
        return case

    def test_outputs_have_their_named_dimensions(self, case):
        fit = case.fit(case.dataset.make_data())
        sizes = {}
        assert fit.converged
        assert set(fit.posterior) == set(fit.model.dims)
        for name, dims in fit.model.dims.items():
            for dim, size in zip(dims, fit.posterior[name].mean.shape, strict=True):
                assert sizes.setdefault(dim, size) == size

    def test_jit_equals_eager(self, case):
        eager, compiled = (
            run(case.model, case.method, case.dataset.make_data())
            for run in (fit_with_method, jax.jit(fit_with_method))
        )
        case.assert_same(get_moments(compiled), get_moments(eager))
        assert compiled.steps == eager.steps
        program = (
            jax.jit(fit_with_method)
            .lower(case.model, case.method, case.dataset.make_data())
            .as_text()
        )
        assert "python_cpu_callback" not in program  # which would stall a GPU

    def test_vmap_equals_a_loop(self, case):
        datasets = [case.dataset.make_data(seed) for seed in range(3)]
        looped = stack_trees([get_moments(case.fit(data)) for data in datasets])
        case.assert_same(
            get_moments(batched_fit(case.model, case.method, stack_trees(datasets))), looped
        )

    def test_invalid_replication_does_not_affect_others(self, case):
        datasets = [case.dataset.make_data(seed) for seed in range(3)]
        case.dataset.get_outcome(datasets[1])[5] = np.inf
        fits = batched_fit(case.model, case.method, stack_trees(datasets))
        assert list(fits.status) == [0, vb.Status.INVALID_INPUT, 0]
        assert np.isnan(fits.posterior[case.output].mean[1]).all()
        last = jax.tree.map(lambda values: values[2], get_moments(fits))
        case.assert_same(last, get_moments(case.fit(datasets[2])))

    def test_padded_equals_sliced(self, case):
        data = case.dataset.make_data()
        periods = len(case.dataset.get_outcome(data))
        rows = np.insert(np.ones(periods, bool), [0, 0, 7, periods - 2, periods, periods], False)
        padded, kept = case.dataset.pad_data(data, rows)
        expected = get_moments(case.fit(data))
        case.assert_same(select_entries(case, get_moments(case.fit(padded)), kept), expected)

    @pytest.mark.parametrize("factor", [1e-6, 1e6])
    def test_rescaled_data_give_rescaled_results(self, case, factor):
        data = case.dataset.make_data()
        rescaled, factors = case.dataset.rescale_data(data, factor)
        unscaled = {}
        for name, (mean, *sds) in get_moments(case.fit(rescaled)).items():
            scale = factors.get(name, 1)
            shift = factors.get("shifts", {}).get(name, 0)
            unscaled[name] = [(mean - shift) / scale, *(sd / np.abs(scale) for sd in sds)]
        case.assert_same(unscaled, get_moments(case.fit(data)))

    def test_reordered_columns_give_reordered_results(self, case):
        data = case.dataset.make_data()
        expected = select_entries(case, get_moments(case.fit(data)), dict(case.dataset.positions))
        case.assert_same(get_moments(case.fit(case.dataset.reorder_data(data))), expected)

    def test_a_new_hyperparameter_does_not_retrace(self, case, compilations):
        data = case.dataset.make_data()
        first = case.fit(data)
        compilations.clear()
        second = vb.fit(
            case.build_with_new_hyperparameters(), data, method=vb.CoordinateAscent(tol=0.0)
        )
        assert not compilations
        assert not np.allclose(
            first.posterior[case.output].mean, second.posterior[case.output].mean
        )

    def test_dataframe_and_array_results_agree(self, case):
        data = case.dataset.make_data()
        with jax.enable_x64(False):
            result = case.fit_dataframe(data)
        case.assert_same(get_moments(result.fit), get_moments(case.fit(data)))

    def test_a_result_survives_pickling(self, case):
        data = case.dataset.make_data()
        fit = case.fit(data)
        assert eqx.tree_equal(pickle.loads(pickle.dumps(fit)), fit)
        if case.dataset.fit_dataframe:
            result = case.fit_dataframe(data)
            assert pickle.loads(pickle.dumps(result)).summary() == result.summary()

    def test_draws_agree_with_the_marginals(self, case):
        posterior = case.fit(case.dataset.make_data()).posterior
        for name, draws in posterior.sample(jax.random.key(0), 8000).items():
            mean = np.asarray(posterior[name].mean)
            sd = np.asarray(posterior[name].sd)
            assert (np.abs(draws.mean(axis=0) - mean) <= 0.06 * sd + 1e-3).all()
            if isinstance(posterior[name], StudentT):  # its tails make the draws' sd unsteady
                build_outputs = np.subtract(*np.quantile(draws, [0.9, 0.1], axis=0))
                assert_close(
                    build_outputs, -np.subtract(*posterior[name].interval(0.8)), 0.08, 1e-6
                )
            elif name != "inclusion":
                assert_close(draws.std(axis=0), sd, rtol=0.08)

    def test_elbo_is_nondecreasing(self, case):
        fit = case.fit(case.dataset.make_data())
        assert fit.objective_kind in ("ELBO", "log likelihood")
        assert np.diff(fit.history).min() >= -1e-9 * abs(fit.objective)

    def test_gradients_match_finite_differences(self, case):
        data = case.dataset.make_data()
        if case.allows_missing:
            case.dataset.get_outcome(data).reshape(len(case.dataset.get_outcome(data)), -1)[
                [0, 5], 0
            ] = np.nan

        def sum_moments(inputs):
            output = vb.fit(*inputs, method=case.precise_method).posterior[case.output]
            return output.mean.sum() + (0 if isinstance(output, Point) else output.sd.sum())

        inputs, masks = eqx.partition((case.model, data), eqx.is_inexact_array)
        gradient = jax.jit(jax.grad(lambda inputs: sum_moments(eqx.combine(inputs, masks))))(inputs)
        # Each entry moves in proportion to its distance from 1, which keeps an intercept constant.
        rng = np.random.default_rng(0)
        step = jax.tree.map(
            lambda a: case.step * np.nan_to_num(a - 1) * a * rng.normal(size=a.shape), inputs
        )
        step = jax.tree.map(np.nan_to_num, step)
        up, down = (
            sum_moments(eqx.combine(jax.tree.map(move, inputs, step), masks))
            for move in (np.add, np.subtract)
        )
        directional_derivative = sum(
            np.vdot(*pair) for pair in zip(*map(jax.tree.leaves, (gradient, step)), strict=True)
        )
        assert_close(directional_derivative, (up - down) / 2, rtol=2e-3, atol=0)
