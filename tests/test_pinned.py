"""A change of design must leave the numbers of these runs as they are."""

import json

import pytest

from tests import helpers, pinned

EXPECTED = json.loads(pinned.FILE.read_text())
QUICK, SLOW = list(pinned.RUNS)[:4], list(pinned.RUNS)[4:]


@pytest.mark.parametrize("name", [*QUICK, *map(helpers.slow, SLOW)])
def test_the_numbers_hold(train, name):
    found = pinned.numbers(train(**pinned.RUNS[name]))
    for key, values in EXPECTED[name].items():
        assert found[key] == pytest.approx(values, rel=2e-5, abs=2e-6), key
