"""Runs the manual's `bash` and `python` blocks, page by page, and follows its links."""

import os
import re
import runpy
import shlex
from pathlib import Path

import pytest

from fedtrain.cli.flags import COMMAND_FLAGS
from fedtrain.config import OPTIONS
from fedtrain.config.sites import SITE_OPTIONS
from fedtrain.main import main
from fedtrain.system import private_network, stacks
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
BLOCK = re.compile(
    r'^```(bash|python|text(?= title))(?: title="(.*?)")?\n(.*?)^```', re.MULTILINE | re.DOTALL
)
# What these pages' commands show does not depend on how long they train.
SHORTER = {
    "data.md": ["--rounds=1", "--engine=compiled"],
    "algorithms.md": ["--rounds=3"],
    "images.md": ["--rounds=1", "--engine=compiled"],
    "own-algorithm.md": ["--rounds=3", "--engine=compiled"],
    "tasks.md": ["--rounds=1", "--engine=compiled"],
}


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name
)
@pytest.mark.slow
def test_examples(page, capsys, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    runpy.run_path(str(ROOT / "docs/sample_data.py"))
    for language, file, code in BLOCK.findall(page.read_text()):
        capsys.readouterr()  # What an earlier block printed must not count for this one.
        if file:
            Path(file).write_text(code)
        elif language == "python":
            exec(compile(code, page.name, "exec"), {"__name__": "example"})
            assert capsys.readouterr().out
        else:
            for line in code.replace("\\\n", " ").splitlines():
                program, *arguments = shlex.split(line)
                assert os.path.basename(program) == "fedtrain"
                shorter = SHORTER.get(page.name, []) if arguments[0].startswith("--") else []
                status = main([*arguments, *shorter])
                printed = capsys.readouterr()
                if not stacks.IS_PINNED and "needs Python 3.11" in printed.err:
                    continue
                if "--open_ports" in printed.err and not private_network.is_available():
                    continue
                assert status == 0, printed.err
                outputs = [a.partition("=")[2] for a in arguments if a.startswith("--output=")]
                assert all(map(os.path.exists, outputs)) if outputs else printed.out, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_flags_that_the_pages_name_exist():
    texts = (re.sub(r"### Removed flags\n[^#]*", "", page.read_text()) for page in PAGES)
    named = {flag for text in texts for flag in re.findall(r"`--(\w+)[`=]", text)}
    ours = {*OPTIONS, *SITE_OPTIONS, *COMMAND_FLAGS, "flagfile"}
    of_scripts = {"quick", "fashion_mnist", "only", "repeats", "workloads", "contenders"}
    assert named - ours <= {*of_scripts, "host", "prefix"}
