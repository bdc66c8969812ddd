"""The on-disk cache of compiled programs, and the cache in memory."""

import os
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import vbjax as vb
from tests.support import ROOT, assert_close, run_python
from vbjax.backend import cache, programs
from vbjax.backend.random import draw_normals
from vbjax.inference.model import AbstractModel
from vbjax.posterior.marginals import Empirical

KEY = jax.random.key(0)
FIT_SCRIPT = """
import jax, numpy as np, sys, vbjax as vb
events = []
jax.monitoring.register_event_duration_secs_listener(lambda name, _, **__: events.append(name))
before = dict(jax.config.values)
X = np.random.default_rng(0).normal(size=(int(sys.argv[1]), 3))
with jax.enable_x64(True):
    fit = vb.fit(vb.KoopKorobilis(), vb.RegressionData(X[:, 0] + X[:, 2], X[:, :2]))
assert jax.config.values == before
print(sum("backend_compile" in name for name in events))
print(np.asarray(fit.posterior["coef"].mean).sum())
"""


@pytest.fixture
def entry_directory(tmp_path, monkeypatch, _disable_program_cache_if_patched):
    """An empty cache, in place of the tests' shared one."""
    monkeypatch.delenv(cache.DISABLE_VARIABLE)
    monkeypatch.setitem(cache._settings, "directory", tmp_path)
    jax.clear_caches()
    yield tmp_path / "programs"
    jax.clear_caches()


def draw_after_clearing_memory(size=3):
    jax.clear_caches()
    return draw_normals(KEY, (size,), np.float64)


def test_enable_cache_expands_the_home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(cache, "_settings", {})
    original = jax.config.values["jax_compilation_cache_dir"]
    jax.config.update("jax_compilation_cache_dir", None)
    try:
        vb.enable_cache("~/cache")
        assert jax.config.values["jax_compilation_cache_dir"] == str(tmp_path / "cache")
    finally:
        jax.config.update("jax_compilation_cache_dir", original)


def test_concurrent_processes_fill_the_default_cache_for_a_later_one(tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path), cache.DIRECTORY_VARIABLE: ""}
    command = [sys.executable, "-c", FIT_SCRIPT, "50"]
    options = {"cwd": ROOT, "env": os.environ | variables, "stdout": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **options) for _ in range(2)]
    outputs = [process.communicate()[0].split() for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    assert run_python("-c", FIT_SCRIPT, "50", **variables).split() == ["0", outputs[0][1]]
    assert run_python("-c", FIT_SCRIPT, "77", **variables).split()[0] == "0"
    (entry,) = (tmp_path / "vbjax/programs").iterdir()
    assert not (entry.stat().st_mode | entry.parent.stat().st_mode) & 0o077


def test_stored_program_is_neither_traced_nor_compiled(entry_directory, compilations, monkeypatch):
    monkeypatch.delenv(cache.DISABLE_VARIABLE, raising=False)
    expected = jax.random.normal(KEY, (3,))
    assert_close(draw_after_clearing_memory(), expected)
    compilations.clear()
    monkeypatch.setattr(jax.random, "normal", lambda *_: pytest.fail("traced again"))
    assert_close(draw_after_clearing_memory(), expected)
    assert not compilations


def test_stored_program_returns_a_module(entry_directory):
    def build_marginal():
        jax.clear_caches()
        return programs.CompiledFunction(Empirical.from_draws)(np.arange(4.0))

    stored, loaded = build_marginal(), build_marginal()
    assert len(list(entry_directory.iterdir())) == 1
    assert jax.tree.structure(loaded) == jax.tree.structure(stored)
    assert loaded.mean == 1.5


@pytest.mark.parametrize("damage", ["empty", "truncated", "changed", "other program"])
def test_damaged_entry_is_replaced(entry_directory, damage):
    draw_after_clearing_memory(2**16)
    (other,) = entry_directory.iterdir()
    expected = draw_after_clearing_memory()
    (entry,) = set(entry_directory.iterdir()) - {other}
    content = entry.read_bytes()
    damaged = {
        "empty": b"",
        "truncated": content[:-100],
        "changed": content[:-100] + bytes([content[-100] ^ 1]) + content[-99:],
        "other program": other.read_bytes(),
    }
    entry.write_bytes(damaged[damage])
    assert cache.read_entry(entry) is None
    assert_close(draw_after_clearing_memory(), expected)
    assert cache.read_entry(entry) is not None


def test_intact_entry_that_cannot_be_loaded_is_replaced(entry_directory):
    expected = draw_after_clearing_memory()
    (entry,) = entry_directory.iterdir()
    cache.write_entry(entry, b"from another version")
    assert_close(draw_after_clearing_memory(), expected)


def test_directory_that_others_can_write_to_is_not_used(entry_directory):
    entry_directory.mkdir()
    entry_directory.chmod(0o777)
    assert_close(draw_after_clearing_memory(), jax.random.normal(KEY, (3,)))
    assert not list(entry_directory.iterdir())


def test_unwritable_cache_costs_only_time(entry_directory, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    with monkeypatch.context() as patch:
        patch.setattr("tempfile.NamedTemporaryFile", refuse)
        assert_close(draw_after_clearing_memory(), jax.random.normal(KEY, (3,)))
    entry_directory.rmdir()
    entry_directory.write_text("a file in place of the directory")
    assert_close(draw_after_clearing_memory(), jax.random.normal(KEY, (3,)))


def test_environment_variable_disables_the_cache(entry_directory, monkeypatch):
    monkeypatch.setenv(cache.DISABLE_VARIABLE, "1")
    draw_after_clearing_memory()
    assert not entry_directory.exists()


def test_least_recently_used_entries_are_evicted(entry_directory, monkeypatch):
    paths = [cache.find_entry_path(index) for index in range(4)]
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", 3500)
    (entry_directory / "notes.txt").write_text("not an entry")
    for age, path in zip((3, 2, 1), paths, strict=False):
        cache.write_entry(path, bytes(1000))
        os.utime(path, (time.time() - age,) * 2)
    cache.read_entry(paths[0])
    cache.write_entry(paths[3], bytes(1000))
    assert [path.exists() for path in paths] == [True, False, True, True]
    assert (entry_directory / "notes.txt").exists()


def test_key_covers_the_source_the_libraries_and_the_processor(entry_directory, monkeypatch):
    def find_path():
        cache._describe_installation.cache_clear()
        return cache.find_entry_path("signature")

    paths = [find_path()]
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_IMPORTED_SOURCE_DIGEST", b"edited")
        paths.append(find_path())
        cache.write_entry(paths[-1], b"traced from source that has since changed")
        assert not paths[-1].exists()
        patch.setattr("importlib.metadata.version", lambda _: "0.0")
        paths.append(find_path())
        patch.setattr(cache, "_describe_processor", lambda: ["other"])
        paths.append(find_path())
    assert find_path() == paths[0]
    assert len(set(paths)) == 4


class UserModel(AbstractModel):
    pass


@pytest.mark.parametrize(
    "value", [lambda x: x, draw_after_clearing_memory, np.sum, jax.numpy.sum, abs, UserModel]
)
def test_signature_with_foreign_code_has_no_entry(entry_directory, value):
    assert cache.find_entry_path((vb.TVPRegression, np.dtype(float), "text")) is not None
    assert cache.find_entry_path((vb.TVPRegression, value)) is None


def test_fit_of_a_users_density_is_not_stored(entry_directory):
    def compute_log_density(parameters):
        return -((parameters["x"] - centre) ** 2).sum() / 2

    for centre in (1.0, 5.0):
        jax.clear_caches()
        model = vb.LogDensity(compute_log_density, {"x": np.zeros(1)})
        method = vb.NUTS(draws=200, warmup=100, chains=1)
        fit = vb.fit(model, method=method, key=KEY)
        assert_close(fit.posterior["x"].mean, [centre], 0, 0.3)
    assert not list(entry_directory.glob("*"))


def test_least_recently_used_program_is_released_from_memory(compilations, monkeypatch):
    monkeypatch.setattr(programs, "MAX_LOADED_PROGRAMS", 2)
    jax.clear_caches()
    double = programs.CompiledFunction(lambda x: 2 * x)
    for size, compilation_count in [(1, 1), (2, 2), (1, 2), (3, 3), (1, 3), (2, 4)]:
        assert_close(double(np.ones(size)), np.full(size, 2))
        assert len(compilations) == compilation_count


def test_progress_bar_reports_a_slow_compilation(monkeypatch, capsys):
    compile_program = jax.stages.Lowered.compile
    monkeypatch.setattr(programs, "PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr(
        jax.stages.Lowered, "compile", lambda self: time.sleep(0.5) or compile_program(self)
    )
    triple = programs.CompiledFunction(lambda x: 3 * x)
    assert triple(np.ones(())) == 3
    assert "Compiling" in capsys.readouterr().err
    assert triple(np.ones(())) == 3
    assert not capsys.readouterr().err
