"""Secure aggregation between the two halves of Flower's SecAgg+, without a network."""

import numpy as np
import pytest
from flwr.common.secure_aggregation.crypto import shamir
from flwr.common.secure_aggregation.secaggplus_constants import Key, Stage
from flwr.supercore.primitives.asymmetric import generate_key_pairs, private_key_to_bytes

from fedtrain.federation.base import Refused
from fedtrain.sites.flower import masking
from fedtrain.sites.wire import Vector


def masked_sum(vectors, lost=(), at_stage=None, tamper=lambda part: part, min_sites=(3, 3)):
    """`min_sites` has the coordinator's and the sites'. Returns who counted, and their refusals."""
    sites, gone, refusals = [masking.SiteMasking(min_sites[1]) for _ in vectors], set(), []
    digits = np.arange(2**32 - 9, 2**32, dtype="<u4")
    own = [Vector(digits, vector) for vector in vectors]

    def exchange(parts):
        if next(iter(parts.values()))[Key.STAGE] == at_stage:
            gone.update(lost)
        replies = {}
        for n, part in parts.items():
            try:
                if n not in gone:
                    vector = own[n] if masking.takes_vectors(part) else None
                    replies[n] = sites[n].step(tamper(part), vector, 1.0)
            except Refused:
                refusals.append(part[Key.STAGE])
        return replies.items()

    opened = masking.open_sum(range(len(vectors)), min_sites[0], own[0], 1.0, exchange)
    if opened:
        np.testing.assert_array_equal(opened[1].digits, len(opened[0]) * digits.astype(np.int64))
    return opened and (opened[0], opened[1].floats), set(refusals)


def vectors_of(sites):
    return np.random.default_rng(sites).normal(size=(sites, 50)) * 10.0 ** np.linspace(-6, 5, 50)


@pytest.mark.parametrize("stage", [None, *Stage.all()])
def test_the_sum_is_that_of_the_sites_whose_vectors_came(stage):
    vectors = vectors_of(4)
    (counted, total), _ = masked_sum(vectors, [1], stage)
    assert counted == ([0, 1, 2, 3] if stage in (None, Stage.UNMASK) else [0, 2, 3])
    np.testing.assert_allclose(total, vectors[counted].sum(axis=0), rtol=0, atol=1e-8)


@pytest.mark.parametrize("stage", Stage.all())
def test_no_sum_of_two_is_opened(stage):
    assert masked_sum(vectors_of(3), [1], stage) == (None, set())


@pytest.mark.parametrize("stage", Stage.all())
def test_by_default_no_sum_is_opened_without_one_of_the_sites(stage):
    assert masked_sum(vectors_of(5), [1], stage, min_sites=(5, 5)) == (None, set())


def test_a_sum_of_all_the_sites_opens_although_none_has_dealt_a_share_of_its_key():
    vectors = vectors_of(5)
    (counted, total), _ = masked_sum(vectors, min_sites=(5, 5))
    np.testing.assert_allclose(total, vectors.sum(axis=0), rtol=0, atol=1e-8)
    key = private_key_to_bytes(generate_key_pairs()[0])
    assert counted == [0, 1, 2, 3, 4] and set(masking._dealt_shares(key, 5, 5)) == {bytes(4)}
    assert shamir.combine_shares(masking._dealt_shares(key, 4, 5)[1:]) == key


def test_a_site_holds_the_coordinator_to_its_own_min_sites():
    assert masked_sum(vectors_of(5), min_sites=(4, 5)) == (None, {Stage.SETUP})


def test_a_site_refuses_a_lower_threshold():
    def lower(part):
        return part | {Key.THRESHOLD: 2} if Key.THRESHOLD in part else part

    assert masked_sum(vectors_of(4), tamper=lower) == (None, {Stage.SETUP})


def test_a_site_does_not_help_to_open_a_sum_of_two():
    def two_only(part):
        if not masking.opens_the_sum(part):
            return part
        active = part[Key.ACTIVE_NODE_ID_LIST]
        return part | {Key.ACTIVE_NODE_ID_LIST: active[:2], Key.DEAD_NODE_ID_LIST: active[2:]}

    assert masked_sum(vectors_of(4), tamper=two_only) == (None, {Stage.UNMASK})


def test_masks_depend_on_the_whole_seed():
    """Flower's own generator folds these two seeds to the same 32 bits."""
    first, second = b"abcdefgh" + bytes(24), b"efghabcd" + bytes(24)
    generators = (
        masking.workflow.pseudo_rand_gen,
        masking.secaggplus_mod.__globals__["pseudo_rand_gen"],
    )
    for generate in generators:
        [a], [b] = (generate(seed, 2**62, [(1000,)]) for seed in (first, second))
        assert not (a == b).any() and 0.45 < a.mean() / 2**62 < 0.55
