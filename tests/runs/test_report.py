"""The pages as a real browser sees them."""

import html.parser
import os
import shlex
import shutil
import subprocess

import pytest

import fedtrain
from tests import helpers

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
        "Step times",
    }  # fmt: skip
    assert "\n'=1+1," in (result.run_dir / "clients.csv").read_text()


@pytest.mark.slow
def test_a_regressions_report_has_residuals_and_a_command_that_repeats_it(train, frame, tmp_path):
    frame.to_csv("it's $HOME; a.csv", index=False)
    result = train(data="it's $HOME; a.csv", label="size (cm)", rounds=3)
    page = in_browser(result.run_dir / "report.html", tmp_path)
    assert "Test residuals" in page.pictures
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
