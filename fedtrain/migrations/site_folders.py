"""Brings a site's folder up to today's format."""

from __future__ import annotations

import re
import shutil
from pathlib import Path


def copy_studies(site: Path, studies: Path) -> None:
    """Fills a new folder of studies. Format 2 had one export, which the next study replaced."""
    for states in site.glob("states/*"):
        shutil.copytree(states, studies / states.name / "states")
    if (site / "export").exists():
        shutil.copytree(site / "export", studies / "earlier/export")


def digests_sent_without_key(audit: Path) -> list[str]:
    """Returns the plain digests that format 2 sent, by which its stored runs know the site."""
    return sorted({*re.findall(r'"digest": "([0-9a-f]{64})"', audit.read_text())})
