"""The pages as a real browser sees them."""

import html.parser
import os
import shlex
import shutil
import subprocess

import numpy as np
import pandas as pd
import psutil
import pytest
from sklearn import calibration, metrics

import fedtrain
from fedtrain.reports import charts, drawing
from fedtrain.reports.canvas import Canvas, shortened
from tests import helpers
from tests.tasks import samples

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.charts
MARKUP = "<img src=x onerror=document.title=1>"
COLUMN = "</table><script>document.title=2</script> $\\frac$"


class Page(html.parser.HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text.strip())

    @property
    def pictures(self):
        return {attributes["alt"] for tag, attributes in self.tags if tag == "img"}


def in_browser(path, tmp_path):
    """Opens a lone copy of the page, so that it cannot lean on a file beside it."""
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    copy = shutil.copy(path, tmp_path / "alone.html")
    flags = [
        "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
        "--disable-background-networking", "--disable-component-update", "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]  # fmt: skip
    done = subprocess.run(
        [CHROMIUM, *flags, "--dump-dom", f"file://{copy}"], capture_output=True, timeout=120
    )
    page = Page(done.stdout.decode())
    assert not {"script", "link", "iframe"} & {tag for tag, _ in page.tags}
    assert all(a["src"].startswith("data:image/png") for _, a in page.tags if "src" in a)
    return page


def test_a_classifiers_report_shows_markup_as_text(train, frame, tmp_path):
    table = frame.rename(columns={"noise": COLUMN}).replace({"yes": MARKUP, "north": "=1+1"})
    result = train(data=table, label="y", client_column="site", rounds=10)
    page = in_browser(result.run_dir / "report.html", tmp_path)
    assert {MARKUP, COLUMN, "=1+1", f"{result.test['accuracy']:.4f}"} <= set(page.texts)
    assert "Confusion matrix" in page.texts
    assert page.pictures == {
        "Loss", "Validation accuracy", "Label mix per client", "Test accuracy per client",
        "Step times", "ROC curve", "Precision and recall", "Calibration", "Permutation importance",
        "Decision curve",
    }  # fmt: skip
    assert "cluster_timeout" not in page.texts and "encoding" not in page.texts
    low, high = result.test["intervals"]["pr_auc"]
    assert {"Average precision", f"{low:.4f} to {high:.4f}"} <= set(page.texts)
    assert not {"pr_auc", "num_examples", "worst_tenth", "test_examples"} & set(page.texts)
    assert "\n'=1+1," in (result.run_dir / "clients.csv").read_text()


@pytest.mark.slow
def test_a_regressions_report_has_residuals_and_a_command_that_repeats_it(train, frame, tmp_path):
    frame.to_csv("it's $HOME; a.csv", index=False)
    result = train(data="it's $HOME; a.csv", label="size (cm)", rounds=3)
    page = in_browser(result.run_dir / "report.html", tmp_path)
    assert "Residuals" in page.pictures
    [command] = [text for text in page.texts if text.startswith("python -m fedtrain.main")]
    assert helpers.cli(*shlex.split(command)[3:], "--run_dir=again").returncode == 0
    helpers.assert_close(helpers.weights("again"), helpers.weights(result), atol=0)


@pytest.mark.slow
def test_a_comparison_shows_markup_as_text(frame, tmp_path):
    table = frame.rename(columns={"noise": MARKUP, "colour": "$\\frac$"})
    grid = {"ignore_columns": [MARKUP, "$\\frac$"]}
    fedtrain.sweep(grid, data=table, label="y", rounds=2, run_dir="s")
    page = in_browser("s/comparison.html", tmp_path)
    assert MARKUP in page.texts and len(page.pictures) == 1


@pytest.fixture
def drawn(monkeypatch):
    """The figures of the latest report, by their titles."""
    figures, draw = {}, charts.of_run

    def keeping(*given):
        found = draw(*given)
        figures.update({title: chart.figure() for title, chart in found.items()})
        return found

    monkeypatch.setattr(charts, "of_run", keeping)
    return figures


def bars_of(figure):
    [axes] = figure.axes
    names = [label.get_text().strip() for label in axes.get_yticklabels()]
    return dict(zip(names, (bar.get_width() for bar in axes.patches)))


def test_the_bars_are_named_and_the_curves_are_scikit_learns(train, drawn):
    frame, test = (samples.only(samples.tagged(seed=seed), "rare", "site") for seed in (0, 1))
    run = train(data=frame, test_data=test, label="rare", client_column="site", rounds=10)
    clients = pd.read_csv(run.run_dir / "clients.csv", index_col="client")
    assert bars_of(drawn["Test accuracy per client"]) == pytest.approx(clients.accuracy.to_dict())
    rises = bars_of(drawn["Permutation importance"])
    assert min(rises["u"], rises["v"]) > 0.05 > 0.01 > max(abs(rises["noise"]), abs(rises["kind"]))

    chance = fedtrain.load_model(run.run_dir).predict(test).probability_1
    roc = metrics.roc_curve(test.rare, chance, drop_intermediate=False)[:2]
    np.testing.assert_allclose(drawn["ROC curve"].axes[0].lines[1].get_data(), roc)
    precision, recall, _ = metrics.precision_recall_curve(test.rare, chance)
    ours = drawn["Precision and recall"].axes[0].lines[0].get_xydata()[1:]
    np.testing.assert_allclose(ours.T, [recall[-2::-1], precision[-2::-1]])
    expected = calibration.calibration_curve(test.rare, chance, n_bins=10, strategy="uniform")[::-1]
    np.testing.assert_allclose(drawn["Calibration"].axes[0].lines[1].get_data(), expected)


@pytest.mark.slow
def test_the_reports_of_the_other_tasks(train, drawn, tmp_path):
    frame = samples.readings(sites=[MARKUP])
    page = in_browser(
        train(data=frame, rounds=2, **samples.FORECAST).run_dir / "report.html", tmp_path
    )
    assert "Last value RMSE" in page.texts
    last, true, _ = (line.get_ydata() for line in drawn[f"Forecast for {MARKUP}"].axes[0].lines)
    np.testing.assert_allclose([last, true], [frame.level[-40:-1], frame.level[-39:]], rtol=1e-5)

    frame = samples.only(samples.tagged(), "calm", "rare").rename(columns={"calm": MARKUP})
    page = in_browser(
        train(data=frame, label=[MARKUP, "rare"], rounds=2).run_dir / "report.html", tmp_path
    )
    assert {MARKUP, "Micro-F1", "Each label"} <= set(page.texts) and "ROC curve" in page.pictures
    run = train(data=samples.verses(), model="gru", hidden_units=4, rounds=1, **samples.LANGUAGE)
    assert "Perplexity" in in_browser(run.run_dir / "report.html", tmp_path).texts


def test_the_helper_draws_what_this_process_would_and_one_that_has_gone_loses_nothing(monkeypatch):
    canvas, before = Canvas(), set(psutil.Process().children())
    for number in range(3):
        canvas.new(str(number), "x", "y").plot([0, number], label="line")
    wanted = [*canvas.charts.values()]
    expected = drawing.as_pngs(wanted)
    with drawing.helper():
        with monkeypatch.context() as patch:
            patch.setattr(drawing, "as_bytes", None)
            canvas.new("1", "x", "y").plot([0, 9], label="line")
            # The second of these is not asked for in the end.
            drawing.begin([wanted[2], canvas.charts["1"]])
            assert drawing.as_pngs(wanted) == expected
        assert drawing.as_pngs(wanted) == expected  # The helper has ended after its one report.
    assert set(psutil.Process().children()) == before


def test_long_names_keep_what_tells_them_apart():
    names = ["processed.cleveland.data", "processed.va.data"]
    assert shortened(names, 10) == [" cleve…data", " va.data"]
    assert shortened(["site-1", "site-2"], 10) == [" site-1", " site-2"]
