"""Flower's SecAgg+ (Bell et al., 2020), with strong masks and a precision beyond float32's.

Each site adds masks that cancel in the sum. It also deals shares of its secrets to the others, so
that the masks of a site that drops out can still be taken off. A sum that must hold all the sites
does without that. Every site is every other's neighbour.
"""

from __future__ import annotations

import hashlib
import math
import time
import types
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from flwr.app import ArrayRecord, ConfigRecord, Context, Message, Metadata, RecordDict
from flwr.client.mod import secaggplus_mod
from flwr.common import (
    Code,
    FitIns,
    FitRes,
    Status,
    bytes_to_ndarray,
    ndarray_to_bytes,
    ndarrays_to_parameters,
    parameters_to_ndarrays,
)
from flwr.common.secure_aggregation import quantization
from flwr.common.secure_aggregation.crypto import shamir
from flwr.common.secure_aggregation.secaggplus_constants import (
    RECORD_KEY_CONFIGS,
    RECORD_KEY_STATE,
    Key,
    Stage,
)
from flwr.compat.common.recorddict_compat import fitres_to_recorddict
from flwr.server import LegacyContext
from flwr.server.workflow import constant
from flwr.server.workflow.secure_aggregation import secaggplus_workflow as workflow
from flwr.supercore.task_identity import TaskIdentity

from fedtrain.errors import first_line
from fedtrain.federation.base import NoAnswer, Refused
from fedtrain.sites.messages import FEWEST_IN_A_SUM, Masking
from fedtrain.sites.wire import Vector

_LARGEST_VALUE = 2.0**20
_DIGIT = _LARGEST_VALUE / 2**32  # This is far above the rounding, so digits add up exactly.
_STEPS, _MODULUS = 2**52, 2**62  # So a value is rounded to a multiple of 2 ** -31.
_FIRST_NODE = 2  # Flower keeps the node numbers below this for itself.
_NUMBER = "site number"
_SEED_BYTES = 32  # A private key is several times as long.
_WHOLE = bytes(4)  # One of Shamir's shares begins with its number, which is never 0.
_FIXED = {
    Key.CLIPPING_RANGE: _LARGEST_VALUE,
    Key.TARGET_RANGE: _STEPS,
    Key.MOD_RANGE: _MODULUS,
    Key.MAX_WEIGHT: 1.0,
}
_ANSWERS = {
    Stage.SETUP: {Key.PUBLIC_KEY_1, Key.PUBLIC_KEY_2},
    Stage.SHARE_KEYS: {Key.DESTINATION_LIST, Key.CIPHERTEXT_LIST},
    Stage.COLLECT_MASKED_VECTORS: set(),
    Stage.UNMASK: {Key.NODE_ID_LIST, Key.SHARE_LIST},
}

# This sends each site, by its number, its part of one stage. It yields the parts as they come back,
# each with its masked vector. That travels apart from the rest, since it must go in pieces.
Exchange = Callable[[dict[int, Masking]], Iterable[tuple[int, tuple[Masking, bytes]]]]


class Restarted(Exception):
    """A site has lost its secrets, so the sum must begin anew."""


def strong_masks(seed: bytes, modulus: int, shapes: list[tuple[int, ...]]) -> list[np.ndarray]:
    """Returns masks from the key stream of AES-256-CTR. Flower's own fold their seed to 32 bits."""
    key = algorithms.AES256(hashlib.sha256(seed).digest())
    stream = Cipher(key, modes.CTR(bytes(16))).encryptor()
    parts = (np.frombuffer(stream.update(bytes(8 * math.prod(shape))), "<i8") for shape in shapes)
    return [(part & (modulus - 1)).reshape(shape) for part, shape in zip(parts, shapes)]


def _dealt_shares(secret: bytes, threshold: int, sites: int) -> list[bytes]:
    """Splits one of a site's two secrets, unless the sum opens only with all the sites.

    Shamir's scheme costs the cube of their number, and serves to take off the masks of a site that
    has gone. Without that need, the key of the pairwise masks never leaves the site. The seed of
    its own mask then hides nothing that those do not, and is handed on whole.
    """
    if threshold < sites:
        return shamir.create_shares(secret, threshold, sites)
    return [_WHOLE + secret * (len(secret) == _SEED_BYTES)] * sites


def _combined_shares(shares: list[bytes]) -> bytes:
    is_whole = shares[0].startswith(_WHOLE)
    return shares[0].removeprefix(_WHOLE) if is_whole else shamir.combine_shares(shares)


secaggplus_mod.__globals__["create_shares"], workflow.combine_shares = (
    _dealt_shares,
    _combined_shares,
)
secaggplus_mod.__globals__["pseudo_rand_gen"] = workflow.pseudo_rand_gen = strong_masks
# Flower rounds to 32 bits, and at random. With steps this fine, the nearest one will do.
quantization._stochastic_round = lambda values: np.rint(values).astype(np.int64)


def _threshold(sites: int, min_sites: int) -> int:
    """Returns the fewest of the sites that are asked whose sum is opened."""
    return max(FEWEST_IN_A_SUM, sites // 2 + 1, min_sites)


def takes_vectors(part: Masking) -> bool:
    return part.get(Key.STAGE) == Stage.COLLECT_MASKED_VECTORS


def opens_the_sum(part: Masking) -> bool:
    return part.get(Key.STAGE) == Stage.UNMASK


def _result(vectors: list[np.ndarray]) -> RecordDict:
    """Wraps vectors as Flower's result, with the weight 1 since they are weighted already."""
    result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(vectors), 1, {})
    return fitres_to_recorddict(result, keep_input=False)


class SiteMasking:
    """A site's half. Its secrets last for one sum, and stay in memory."""

    def __init__(self, min_sites: int) -> None:
        """`min_sites` is the fewest sites in a sum that this site helps to open."""
        self._min_sites, self._node = min_sites, 0
        self._context = Context(0, 0, {}, RecordDict(), {})

    def check_in_step(self, part: Masking) -> None:
        """Raises `NoAnswer` if the site was restarted during this sum, and has lost its secrets."""
        stages, state = Stage.all(), self._context.state.config_records.get(RECORD_KEY_STATE)
        following = dict(zip(stages, stages[1:])).get(str(state["current_stage"]) if state else "")
        if part.get(Key.STAGE) not in (Stage.SETUP, following):
            raise NoAnswer("restarted")

    def step(self, part: Masking, vector: Vector | None, unit: float) -> tuple[Masking, bytes]:
        """Returns this site's part of one stage, and the masked vector if that is its turn."""
        if takes_vectors(part) != (vector is not None):
            raise Refused("The coordinator asked for sums without masks.", "masking")
        self.check_in_step(part)
        values = None
        if vector is not None:
            values = np.concatenate([vector.digits * _DIGIT, vector.floats.astype(float) / unit])
            # The coordinator cannot check a masked value, and Flower would clip a large one.
            if not (np.abs(values) < _LARGEST_VALUE).all():
                raise NoAnswer("too_large")
        try:
            self._check_terms(part)
            answer = self._step({k: v for k, v in part.items() if k != _NUMBER}, values)
        except (KeyError, TypeError, ValueError) as error:
            raise Refused(
                f"This site refuses a step of secure aggregation: {first_line(error)}.", "masking"
            ) from error
        masked = map(bytes_to_ndarray, answer.pop(Key.MASKED_PARAMETERS, []))  # type: ignore[arg-type]
        return answer, b"".join(array.astype("<i8", copy=False).data for array in masked)

    def _step(self, part: Masking, vector: np.ndarray | None) -> Masking:
        # The last value lets the coordinator confirm that the masks have cancelled.
        vectors = [] if vector is None else [np.append(vector, 1.0)]
        metadata = Metadata(0, "stage", 1, self._node, "", "", time.time(), 1e9, "train")
        content = RecordDict({RECORD_KEY_CONFIGS: ConfigRecord(dict(part))})
        reply = secaggplus_mod(
            Message(content=content, metadata=metadata),
            self._context,
            lambda question, _: Message(_result(vectors), reply_to=question),
        )
        return dict(reply.content.config_records[RECORD_KEY_CONFIGS])

    def _check_terms(self, part: Masking) -> None:
        if part.get(Key.STAGE) == Stage.SETUP:
            sites, threshold, number = (part[k] for k in (Key.SHARE_NUMBER, Key.THRESHOLD, _NUMBER))
            if not (
                isinstance(sites, int) and isinstance(threshold, int) and isinstance(number, int)
            ):
                raise ValueError("the sites are not counted")
            if threshold < _threshold(sites, self._min_sites):
                raise ValueError("the coordinator could open the sum of too few sites")
            if any(part[name] != value for name, value in _FIXED.items()):
                raise ValueError("the masks would have another range")
            self._node = _FIRST_NODE + number
        if opens_the_sum(part):
            active, dead = part[Key.ACTIVE_NODE_ID_LIST], part[Key.DEAD_NODE_ID_LIST]
            if not (isinstance(active, list) and isinstance(dead, list)):
                raise ValueError("the sites of the sum are not listed")
            if len({*active, *dead}) < len(active) + len(dead):
                raise ValueError("the coordinator asks for both secrets of one site")


class _Workflow(workflow.SecAggPlusWorkflow):
    def share_keys_stage(
        self, grid: workflow.Grid, context: LegacyContext, state: workflow.WorkflowState
    ) -> bool:
        """Runs Flower's stage, and then forgets the sites that have dealt no shares.

        Flower would later ask for the secrets of sites that were lost before they dealt any.
        """
        is_enough = super().share_keys_stage(grid, context, state)
        state.sampled_node_ids = dealers = set(state.active_node_ids)
        state.nid_to_neighbours = {node: set(dealers) for node in dealers}
        return is_enough


class _Round:
    """Stands in for the grid and the strategy between which Flower's workflow runs."""

    def __init__(self, sites: Sequence[int], exchange: Exchange) -> None:
        self._sites, self._exchange = sites, exchange
        self.counted: list[int] = []
        self.mean: np.ndarray | None = None

    def configure_fit(self, *_: object) -> list[tuple[types.SimpleNamespace, FitIns]]:
        nothing = FitIns(ndarrays_to_parameters([]), {})
        return [(types.SimpleNamespace(node_id=_FIRST_NODE + n), nothing) for n in self._sites]

    def send_and_receive(self, messages: Iterable[Message], timeout: None) -> list[Message]:
        questions = {each.metadata.dst_node_id - _FIRST_NODE: each for each in messages}
        parts = {
            n: {**q.content.config_records[RECORD_KEY_CONFIGS], _NUMBER: n}
            for n, q in questions.items()
        }
        answers = {}
        total: np.ndarray | None = None
        for site, (part, masked) in self._exchange(parts):
            answers[site] = part
            if masked:  # The vectors are added as they come, so that only their sum is held.
                vector = np.frombuffer(masked, "<i8")
                total = vector.copy() if total is None else np.add(total, vector, out=total)
        if total is not None:  # Flower puts a weight in front of the vector.
            first = list(map(ndarray_to_bytes, np.split(total, [1])))
            nothing = [ndarray_to_bytes(np.zeros(1, np.int64))] * 2
            answers = {
                n: {Key.MASKED_PARAMETERS: nothing if index else first}
                for index, n in enumerate(answers)
            }
        replies = []
        for site, part in answers.items():
            content = _result([])
            content[RECORD_KEY_CONFIGS] = ConfigRecord(part)
            replies.append(Message(content, reply_to=questions[site]))
        return replies

    def aggregate_fit(
        self, _: int, results: list[tuple[types.SimpleNamespace, FitRes]], failures: object
    ) -> tuple[None, dict[str, float]]:
        self.counted = sorted(proxy.node_id - _FIRST_NODE for proxy, _ in results)
        [self.mean] = parameters_to_ndarrays(results[0][1].parameters)
        return None, {}


def masked_bytes(question: Masking, like: Vector) -> int:
    """Returns the size of the masked vector that is due at this stage."""
    return 8 * (len(like.digits) + len(like.floats) + 2) * takes_vectors(question)


def is_well_formed(question: Masking, answer: Masking, masked: bytes, like: Vector) -> bool:
    """Whether a site's part has the right keys and size. Flower would add up whatever it gets."""
    has_the_keys = set(answer) == _ANSWERS[str(question[Key.STAGE])]
    return has_the_keys and len(masked) == masked_bytes(question, like)


def open_sum(
    sites: Sequence[int], min_sites: int, like: Vector, unit: float, exchange: Exchange
) -> tuple[list[int], Vector] | None:
    """Runs the four stages. Returns the sites that are in the sum, and the sum, if it opened."""
    TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = 1
    state, this_round = RecordDict(), _Round(sites, exchange)
    state[constant.MAIN_CONFIGS_RECORD] = ConfigRecord({constant.Key.CURRENT_ROUND: 0})
    state[constant.MAIN_PARAMS_RECORD] = ArrayRecord()
    context = LegacyContext(Context(1, 1, {}, state, {}), strategy=this_round)
    run = _Workflow(
        1.0, _threshold(len(sites), min_sites), max_weight=1.0, clipping_range=_LARGEST_VALUE,
        quantization_range=_STEPS, modulus_range=_MODULUS,
    )  # fmt: skip
    try:
        with np.errstate(all="ignore"):
            run(this_round, context)
    except (Restarted, KeyError, IndexError, TypeError, ValueError):  # Some keys are unusable.
        return None
    # A workflow that has too few sites left ends without a word.
    if this_round.mean is None or not abs(this_round.mean[-1] - 1) < 1e-6:
        return None
    digits, floats = np.split(this_round.mean[:-1] * len(this_round.counted), [len(like.digits)])
    return this_round.counted, Vector(np.rint(digits / _DIGIT), floats * unit)
