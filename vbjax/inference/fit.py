"""`vb.fit`: the array interface to every model."""

import dataclasses
import time
from typing import Any

from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from vbjax.backend.conversion import cast_tree, concrete_to_numpy, resolve_dtype
from vbjax.backend.devices import use_device_for_single_fit
from vbjax.backend.keys import to_threefry_key
from vbjax.backend.namespace import is_traced
from vbjax.backend.precision import use_full_matmul_precision
from vbjax.errors import ApproximationWarning, ConvergenceWarning, InputError, warn_user
from vbjax.inference import driver
from vbjax.inference.failure_collector import report_failure_flag
from vbjax.inference.fingerprint import compute_fingerprint
from vbjax.inference.model import AbstractMethod, AbstractModel
from vbjax.inference.resumption import read_previous_state
from vbjax.posterior.fit import Fit, Status, Stopwatch, require_fit
from vbjax.typing import Flag
from vbjax.validation import Labels, enforce_checks, require_instance

_EXAMPLE_MODELS = {"PanelData": "SyntheticControl", "CountData": "LDA"}


def fit(
    model: AbstractModel,
    data: Any = None,
    *,
    method: AbstractMethod | None = None,
    key: PRNGKeyArray | None = None,
    init: Fit | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Fit a model to arrays. The function is pure, so it supports `jit`, `vmap` and `grad`.

    Parameters
    ----------
    model : AbstractModel
        The model, such as `vb.TVPRegression()`.
    data : data container or pytree, optional
        The model's data container, such as `vb.RegressionData(y, X)`. A user-defined model takes
        any pytree, or None.
    method : AbstractMethod, optional
        The inference method, such as `vb.NUTS()`. Each model has a default.
    key : JAX random key, optional
        Source of randomness for stochastic methods.
    init : Fit, optional
        A previous fit of the same model to data of the same shape. With the same data and options
        the iteration resumes from it. Otherwise it is at most a starting value.
    dtype : {float64, float32}, default float64
        Precision of the computation. float64 needs JAX's `jax_enable_x64` option.

    Returns
    -------
    Fit
        The posterior, the termination status and the history of the iteration.

    Raises
    ------
    InputError
        If a shape, an option or a concrete value is invalid. An invalid traced value sets
        `fit.status` instead, and makes the outputs NaN.

    Warns
    -----
    ConvergenceWarning
        If a concrete fit does not converge.
    ApproximationWarning
        If a concrete fit converges but `fit.diagnostics.reliable` is false.

    Examples
    --------
    >>> import jax
    >>> import vbjax as vb
    >>> jax.config.update("jax_enable_x64", True)
    >>> data = vb.simulate_tvp(jax.random.key(0), periods=40, predictors=4).data
    >>> fit = vb.fit(vb.KoopKorobilis(), data)
    >>> fit.message
    'The fit converged.'
    >>> fit.posterior["coef"].mean.shape
    (40, 4)
    """
    return fit_labelled(model, data, None, method=method, key=key, init=init, dtype=dtype)


@use_full_matmul_precision
def fit_labelled(
    model: AbstractModel,
    data: Any,
    labels: Labels | None,
    *,
    method: AbstractMethod | None = None,
    key: PRNGKeyArray | None = None,
    init: Fit | None = None,
    dtype: DTypeLike | None = None,
) -> Fit:
    """Run `fit`, with options and error messages that refer to rows and columns by `labels`."""
    require_model(model, type(data), is_array_call=True)
    require_method(method)
    key = None if key is None else to_threefry_key(key)
    if init is not None:
        require_fit(init, "init", type(model), f"a fit of the same model, {type(model).__name__}")
    dtype = resolve_dtype(dtype)
    model, data = model.bind_data(data, dtype, labels or {})
    method = model.resolve_method(method)
    if not isinstance(model, method.model_type):
        default_method = model.resolve_method(None)
        raise InputError(
            f"{type(model).__name__} cannot be fitted by {type(method).__name__}. Omit method= to "
            f"use its default, {type(default_method).__name__}()."
        )
    model = method.get_target_model(model)
    method, model = cast_tree((method, model), dtype)
    is_input_valid = enforce_checks(model.generate_checks(data), labels)

    start_time = time.perf_counter()
    fingerprint = compute_fingerprint(model, data, hash_values=method.max_steps > 0)
    with use_device_for_single_fit(data):
        model, data = model.preprocess_data(method, data, key)
        previous = None
        if init is not None:
            previous, is_init_valid = read_previous_state(
                init, fingerprint, method, model, data, key
            )
            is_input_valid = is_init_valid & is_input_valid
        result = driver.run_method(method, model, data, key, previous, is_input_valid)

    has_failed = _has_failed(result, method)
    if is_traced(result):
        report_failure_flag(has_failed)
        return dataclasses.replace(result, fingerprint=fingerprint)
    if has_failed:
        category = ApproximationWarning if result.converged else ConvergenceWarning
        warn_user(result.message, category)
    stopwatch = Stopwatch(time.perf_counter() - start_time)
    return dataclasses.replace(result, stopwatch=stopwatch, fingerprint=fingerprint)


def _has_failed(result: Fit, method: AbstractMethod) -> Flag:
    """Return whether `result` is unconverged or unreliable. `tol=0` may end at `max_steps`."""
    status = concrete_to_numpy(result.status)
    is_expected_stop = (status == Status.MAX_STEPS.value) & (method.tol == 0)
    has_failed = (status != Status.CONVERGED.value) & ~is_expected_stop
    if result.diagnostics is not None:
        has_failed |= ~concrete_to_numpy(result.diagnostics.reliable)
    return has_failed


def require_model(
    model: Any, data_type: type, is_array_call: bool = False, name: str = "model"
) -> None:
    """Raise `InputError` unless `model` is a model that accepts `data_type`.

    User-defined models accept any data, but only if `is_array_call`, that is, in `vb.fit`. `name`
    is the parameter that received `model`.
    """
    example = _EXAMPLE_MODELS.get(data_type.__name__, "TVPRegression")
    require_instance(name, model, AbstractModel, describe_expected_model(model, example))
    if model.data_type is object and not is_array_call:
        raise InputError(f"{type(model).__name__} takes no formula. Fit it with vb.fit.")
    if not issubclass(data_type, model.data_type):
        hint = f"Pass another {name}."
        if is_array_call:
            hint = (
                f"Pass data=vb.{model.data_type.__name__}(...) or, for a dataframe, call "
                "vb.estimate or vb.counterfactual."
            )
        raise InputError(
            f"{type(model).__name__} is fitted to {model.data_type.__name__}, not to "
            f"{data_type.__name__}. {hint}"
        )


def describe_expected_model(received: Any, example: str = "TVPRegression") -> str:
    """Describe a valid model argument. If `received` is a model class, it replaces `example`."""
    if isinstance(received, type) and issubclass(received, AbstractModel):
        example = received.__name__
    return f"a model, built with brackets as in vb.{example}()"


def require_method(method: Any, name: str = "method") -> None:
    """Raise `InputError` unless `method` is an inference method, or None for the default."""
    is_method_class = isinstance(method, type) and issubclass(method, AbstractMethod)
    example = method.__name__ if is_method_class else "NUTS"
    expected = f"an inference method, built with brackets as in vb.{example}(), or None"
    require_instance(name, method, AbstractMethod | None, expected)
