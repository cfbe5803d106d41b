"""Makes the algorithm that the flags name."""

from __future__ import annotations

import ast
import dataclasses
import inspect
import numbers

from fedtrain.algorithms.base import Algorithm
from fedtrain.algorithms.ditto import Ditto
from fedtrain.algorithms.feddyn import FedDyn
from fedtrain.algorithms.fednova import FedNova
from fedtrain.algorithms.ifca import IFCA
from fedtrain.algorithms.moon import Moon
from fedtrain.algorithms.qffl import QFFL
from fedtrain.algorithms.scaffold import Scaffold
from fedtrain.errors import UserError, listing, suggestion
from fedtrain.system import mistakes, references

ALGORITHMS: dict[str, type[Algorithm]] = {
    "fedavg": Algorithm,
    "scaffold": Scaffold,
    "fednova": FedNova,
    "feddyn": FedDyn,
    "qffl": QFFL,
    "ditto": Ditto,
    "moon": Moon,
    "ifca": IFCA,
}


@dataclasses.dataclass(frozen=True)
class AlgorithmChoice:
    """The options that name a run's algorithm.

    Attributes:
      algorithm: a name, a reference, a class or an instance.
    """

    algorithm: object
    algorithm_args: tuple[str, ...]

    @property
    def flag(self) -> str:
        """How messages name the algorithm."""
        is_built_in = isinstance(self.algorithm, str) and self.algorithm in ALGORITHMS
        return f"--algorithm={self.algorithm}" if is_built_in else "--algorithm"


def create(choice: AlgorithmChoice) -> Algorithm:
    chosen = "fedavg" if choice.algorithm is None else choice.algorithm
    if isinstance(chosen, Algorithm):
        if choice.algorithm_args:
            raise UserError("--algorithm_args would be ignored: --algorithm is an instance.")
        return chosen
    if isinstance(chosen, str):
        if chosen not in ALGORITHMS and ":" not in chosen:
            raise UserError(
                f"Unknown --algorithm {chosen!r}: use {', '.join(ALGORITHMS)} or FILE.py:CLASS."
                + suggestion(chosen, ALGORITHMS)
            )
        chosen = ALGORITHMS.get(chosen) or references.load(chosen, "--algorithm", "CLASS")
    if not (isinstance(chosen, type) and issubclass(chosen, Algorithm)):
        name = getattr(chosen, "__name__", type(chosen).__name__)
        raise UserError(f"--algorithm must be a subclass of fedtrain.Algorithm, and {name} is not.")
    return _constructed(chosen, choice.algorithm_args)


def _constructed(kind: type[Algorithm], items: tuple[str, ...]) -> Algorithm:
    split = [item.partition(":") for item in items]
    arguments = {name.strip(): _value(text.strip()) for name, _, text in split}
    if len(arguments) < len(items):
        raise UserError("--algorithm_args names an argument twice; remove one.")
    signature = inspect.signature(kind)
    try:
        signature.bind(**arguments)
    except TypeError as error:
        raise UserError(
            f"--algorithm_args does not fit {kind.__name__}, which takes "
            f"{listing(signature.parameters) or 'no arguments'}: {error}."
        ) from None
    with mistakes.explaining_errors(kind.__init__, "--algorithm_args" if items else "--algorithm"):
        return kind(**arguments)


def _value(text: str) -> object:
    """Parses a Python literal, true or false. Any other text is returned as it is."""
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return {"true": True, "false": False}.get(text, text)


def name_of(instance: Algorithm) -> str:
    """Returns a name such as `FedDyn(alpha=0.1)`, with the plain arguments that it has kept."""
    kind, attributes = type(instance), vars(instance)
    arguments = [
        f"{name}={value}"
        for name in inspect.signature(kind).parameters
        if isinstance(value := attributes.get(name), str | numbers.Number | tuple)
    ]
    name = "FedAvg" if kind is Algorithm else kind.__name__
    return f"{name}({', '.join(arguments)})" if arguments else name


def as_flags(instance: Algorithm) -> tuple[str, tuple[str, ...]] | None:
    """Returns the --algorithm and --algorithm_args that make an equal instance, or None."""
    kind, attributes = type(instance), vars(instance)
    taken = [name for name in inspect.signature(kind).parameters if name in attributes]
    items = tuple(f"{name}:{attributes[name]!r}" for name in taken)
    try:
        is_equal = vars(_constructed(kind, items)) == attributes
    except ValueError:  # The constructor refused them, or an attribute is an array.
        return None
    reference = references.name_of(kind)
    return (reference, items) if reference and is_equal else None
