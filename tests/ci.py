"""Shares the slow tests between the two stacks, and checks that CI has run every test on one.

    python -m tests.ci OUTCOMES

OUTCOMES is the file that pytest's option --outcomes has filled.
"""

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
# A test may be skipped on both stacks only because the machine lacks one of these.
LACKS = ("network namespace", "Hugging Face", "Chromium", "setpriv")


def listed_for_current():
    """The starts of names in .ci/on-current, each with whether the pinned stack runs it too."""
    lines = (ROOT / ".ci/on-current").read_text().splitlines()
    entries = [line for line in lines if line and not line.startswith("#")]
    return {entry.removeprefix("both "): entry.startswith("both ") for entry in entries}


def share(names, is_pinned):
    """Those of the slow tests' names that this stack runs."""
    listed = listed_for_current()
    if is_pinned:
        elsewhere = tuple(start for start, on_both in listed.items() if not on_both)
        return {name for name in names if not name.startswith(elsewhere)}
    return {name for name in names if name.startswith(tuple(listed))}


def problems(names, outcomes):
    """`outcomes` has (name, outcome, reason) for each time that a test was begun."""
    passed = {name for name, outcome, _ in outcomes if outcome == "passed"}
    excused = {name for name, _, reason in outcomes if any(lack in reason for lack in LACKS)}
    found = [f"{name} ran on neither stack." for name in sorted(names - passed - excused)]
    unused = [s for s in listed_for_current() if not any(name.startswith(s) for name in names)]
    return found + [f".ci/on-current lists {start}, which is no test." for start in unused]


def collected(venv):
    command = [ROOT / venv / "bin/python", "-m", "pytest", "--collect-only", "-q"]
    listing = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    return {line for line in listing.splitlines() if line.startswith("tests/") and "::" in line}


if __name__ == "__main__":
    outcomes = [line.split("\t") for line in Path(sys.argv[1]).read_text().splitlines()]
    names = collected(".venv") | collected(".venv-current")
    if found := problems(names, outcomes):
        sys.exit("\n".join(found))
    passed = names & {name for name, outcome, _ in outcomes if outcome == "passed"}
    print(f"Of {len(names)} tests, {len(passed)} passed on at least one stack.")
