import re

import pytest

from tests.support import ROOT, run_python


def test_import_loads_no_heavy_library_and_changes_no_setting():
    run_python(
        "-c",
        "import sys, jax; before = dict(jax.config.values); import vbjax\n"
        "assert before.items() <= jax.config.values.items()\n"
        "assert not {'pandas', 'matplotlib', 'formulaic', 'numpyro', 'tqdm'} & set(sys.modules)",
    )


def test_the_demo_writes_its_figure_to_the_working_directory(tmp_path):
    assert "Average effect" in run_python("-m", "vbjax.demo", directory=tmp_path)
    assert (tmp_path / "prop99.png").read_bytes().startswith(b"\x89PNG")


def test_the_cache_respects_the_users_directory(tmp_path):
    show = "import jax, vbjax; vbjax.enable_cache(); print(jax.config.jax_compilation_cache_dir)"
    assert run_python("-c", show, XDG_CACHE_HOME=str(tmp_path), VBJAX_CACHE_DIR="").strip() == str(
        tmp_path / "vbjax"
    )
    assert run_python("-c", show, JAX_COMPILATION_CACHE_DIR=str(tmp_path)).strip() == str(tmp_path)


def test_enable_cache_stores_the_users_programs(tmp_path):
    code = f"""
import jax, numpy as np, vbjax as vb
vb.enable_cache({str(tmp_path)!r})
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))
options = dict(variance=1, state_variance=1, initial_variance=1, dtype="f")
jax.jit(lambda y: vb.smooth(y, np.ones((3, 1)), **options))(np.ones(3))
print(events.count("cache_hits"), events.count("compile_requests_use_cache"))
"""
    assert [run_python("-c", code).split() for _ in range(2)] == [["0", "1"], ["1", "1"]]


PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_documentation_examples_run(page, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    cache = f"import vbjax; vbjax.enable_cache({str(ROOT / '.jax_cache')!r})"
    strict = "import warnings; warnings.simplefilter('error', vbjax.ConvergenceWarning)"
    run_python("-c", "\n".join([cache, strict, *examples]), directory=tmp_path)
