"""CI fails if a test is left out on both stacks."""

from tests import ci

LISTED = {f"{start}::test" for start in ci.listed_for_current()}


def test_each_slow_test_is_in_some_stacks_share():
    names = {*LISTED, "tests/test_new.py::test"}
    on_pinned, on_current = ci.share(names, is_pinned=True), ci.share(names, is_pinned=False)
    assert on_pinned | on_current == names
    assert "tests/test_new.py::test" in on_pinned - on_current
    assert "tests/sites/::test" in on_current - on_pinned


def test_a_test_that_passed_on_no_stack_is_named():
    outcomes = [(name, "passed", "") for name in LISTED] + [
        ("on one", "skipped", "needs the pinned stack"),
        ("on one", "passed", ""),
        ("skipped", "skipped", "needs the pinned stack"),
        ("excused", "skipped", "needs a network namespace"),
    ]
    names = {*LISTED, "on one", "skipped", "excused", "on no list"}
    expected = ["on no list ran on neither stack.", "skipped ran on neither stack."]
    assert ci.problems(names, outcomes) == expected
