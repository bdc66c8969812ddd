import gc
import os
from pathlib import Path

# Test workers take a core each, and BLAS threads that wait for one spin. Set before NumPy loads.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Most tests are small, so nearly all their time goes in compiling. The rest are marked heavy.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Tracing makes many objects that live on, and the collector would keep walking through them.
gc.set_threshold(100_000)

import jax
import jaxtyping
import matplotlib
import pytest

pytest.register_assert_rewrite("tests.contracts")

from tests.shapes import enforce_shape_annotations

ROOT = Path(__file__).parent

matplotlib.use("Agg")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

import vbjax as vb

enforce_shape_annotations(["backend", "statespace", "models", "causal"])
vb.enable_cache(ROOT / ".jax_cache")
os.environ["VBJAX_CACHE_DIR"] = str(ROOT / ".jax_cache")  # for the tests' subprocesses


def pytest_addoption(parser):
    parser.addoption("--fast", action="store_true", help="skip the tests that compile a loop")


def pytest_configure(config):
    # In pyproject.toml, this would import JAX before the environment variables above are set.
    config.addinivalue_line("filterwarnings", "error::vbjax.ConvergenceWarning")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")


@pytest.fixture(scope="session")
def reference():
    """The directory of real data and of peers' results."""
    directory = Path(os.environ.get("VBJAX_REFERENCE_DIR", ROOT.parent / "shared"))
    if not (directory / "reference").is_dir():
        abort = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort(f"No reference material in {directory}; set VBJAX_REFERENCE_DIR.")
    return directory


@pytest.fixture(autouse=True)
def _configure_optimization(request):
    is_heavy = request.node.get_closest_marker("heavy") is not None
    jax.config.update("jax_disable_most_optimizations", not is_heavy)
    is_unchecked = request.node.get_closest_marker("unchecked_shapes") is not None
    jaxtyping.config.update("jaxtyping_disable", is_heavy or is_unchecked)


@pytest.fixture(autouse=True, scope="session")
def _skip_compiled_loops(request):
    """Under --fast, skip a test when it first needs the compiled driver or traces a loop."""

    def skip_test(*_, **__):
        pytest.skip("compiles a loop")

    with pytest.MonkeyPatch.context() as patch:
        if request.config.getoption("--fast"):
            patch.setattr("vbjax.inference.driver._run_compiled", skip_test)
            patch.setattr("vbjax.inference.driver._compiled_run_steps", skip_test)
            for name in ("scan", "while_loop", "fori_loop", "map"):
                patch.setattr(jax.lax, name, skip_test)
        yield


@pytest.fixture(autouse=True)
def _disable_program_cache_if_patched(request):
    """The key of a cached program covers the source files, and not what a test patches."""
    if {"monkeypatch", "compilations"} & set(request.fixturenames):
        request.getfixturevalue("monkeypatch").setenv("VBJAX_DISABLE_CACHE", "1")


@pytest.fixture
def compilations():
    """The names of the programs that are compiled, or loaded from the cache, from now on."""
    names = []

    def record_compilation(event, _, fun_name=None, **_other_metadata):
        if event.endswith("backend_compile_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_compilation)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_compilation)


@pytest.fixture(autouse=True, scope="module")
def _clear_compiled_programs():
    """Compiled programs hold memory maps, and XLA crashes when a process has used up Linux's."""
    yield
    jax.clear_caches()


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
