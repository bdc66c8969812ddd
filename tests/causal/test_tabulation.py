"""`Study.tidy` and `vb.tabulate_results`."""

import pickle
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

import vbjax as vb
from tests.causal.simulations import fit_table, simulate_adopters

TABLE = simulate_adopters(0, [12] * 3, 25, 20).eval("y = y - 2 * d")
HOSTILE_NAME = r"<b>$\input{x}_& 5%"


@pytest.fixture(scope="module")
def studies():
    large = TABLE.eval("y = 1e4 * y\nd = d and t < 18\nstate = i // 3")
    return {
        "Default": fit_table(TABLE, outcome_is_log=True),
        HOSTILE_NAME: fit_table(large, vb.DiD(), cluster="state", level=0.95),
    }


def test_tidy_holds_the_attributes_of_the_study(studies):
    study = studies["Default"]
    rows = study.tidy().set_index("term")
    expected = [study.att, study.standard_error, *study.att_interval, study.p_value]
    assert list(rows.loc["att"]) == pytest.approx(expected)
    assert list(rows.loc["cumulative"][:4]) == pytest.approx([24 * x for x in expected[:4]])
    relative = rows.loc["relative_effect", ["estimate", "lower", "upper"]]
    assert list(relative) == pytest.approx([study.relative_effect, *study.relative_interval])


def test_text_holds_the_numbers_with_their_points_aligned(studies):
    table = vb.tabulate_results(studies, decimals=2)
    lines = {re.split(r"\s{2,}", line)[0]: line for line in table.splitlines()}
    first, second = studies.values()
    assert lines["Average effect"].split()[2:] == [f"{first.att:.2f}", f"{second.att:,.2f}"]
    assert f"({second.standard_error:,.2f})" in lines["Standard error"]
    assert lines["95% lower"].split()[2:] == [f"{second.att_interval[0]:,.2f}"]
    assert lines["Observations"].split()[1:] == ["500", "500"]
    assert lines["Clusters"].split()[1:] == ["9"]
    labels = ["Average effect", "Standard error", "p-value", "90% upper", "Average carry-over"]
    points = {match.start() for label in labels for match in re.finditer(r"\.", lines[label])}
    assert len(points) == 2
    assert pickle.loads(pickle.dumps(table)).to_latex() == table.to_latex()


def test_html_is_well_formed_and_keeps_names_as_text(studies):
    root = ElementTree.fromstring(vb.tabulate_results(studies).to_html())
    rows = [[cell.text or "" for cell in row] for row in root.iter("tr")]
    assert rows[0] == ["", "Default", HOSTILE_NAME]
    assert float("".join(rows[3][1:3])) == pytest.approx(studies["Default"].att, abs=1e-3)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_compiles(studies, tmp_path):
    body = vb.tabulate_results(studies).to_latex()
    (tmp_path / "table.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{body}\end{{document}}"
    )
    command = ["pdflatex", "-halt-on-error", "-interaction=batchmode", "table.tex"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_latex_escapes_names(studies):
    latex = vb.tabulate_results(studies).to_latex()
    assert r"\input" not in latex
    assert r"\$\textbackslash{}input\{x\}\_\& 5\%" in latex


@pytest.mark.parametrize(
    ("results", "options", "message"),
    [([], {}, "number of results"), ([3], {}, "a result of vb.counterfactual"), (None, {}, "None")],
)
def test_invalid_results_name_the_cause(results, options, message):
    with pytest.raises(vb.InputError, match=message):
        vb.tabulate_results(results, **options)
