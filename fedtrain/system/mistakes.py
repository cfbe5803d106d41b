"""Turns a mistake in a user's function into one message that names the function and their line."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import textwrap
import traceback
import types
from collections.abc import Callable, Iterator

from fedtrain.errors import UserError, first_line

_GRAPH_HINT = (
    " It is traced into a TensorFlow graph, so use TensorFlow's operations: tf.where or tf.cond "
    "for a condition, and no NumPy on a tensor."
)


@contextlib.contextmanager
def explaining_errors(function: Callable[..., object], flag: str) -> Iterator[None]:
    """Explains an exception from a call of `function`, with the last line of its file that ran."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        code = _code(function)
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if code and frame.filename == code.co_filename]
        is_about_graphs = "symbolic" in str(error).lower()
        what = "cannot work" if isinstance(error, UserError) else f"raised {type(error).__name__}"
        raise UserError(
            f"{flag}: {place(function, lines[-1] if lines else None)} {what}: "
            f"{first_line(error)}{_GRAPH_HINT * is_about_graphs}"
        ) from error


def wrong_result(function: Callable[..., object], flag: str, problem: str) -> UserError:
    """Returns the error for a bad result. `problem` follows the function's name in the message."""
    line = _only_return_line(function)
    where = f" See the return in line {line}." if line else ""
    return UserError(f"{flag}: {place(function)} {problem}.{where}")


def _code(function: Callable[..., object]) -> types.CodeType | None:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(inspect.unwrap(function), "__code__", None)


def place(function: Callable[..., object], line: int | None = None) -> str:
    """Returns a function's name, file and line, for a message."""
    code = _code(function)
    if code is None:
        return getattr(function, "__qualname__", type(function).__name__)
    name = code.co_qualname.rpartition("<locals>.")[2]
    return f"{name} ({code.co_filename}, line {line or code.co_firstlineno})"


def _only_return_line(function: Callable[..., object]) -> int | None:
    try:
        lines, first = inspect.getsourcelines(function)
        tree = ast.parse(textwrap.dedent("".join(lines)))
    except (OSError, TypeError, SyntaxError):  # The source is not at hand, as at a prompt.
        return None
    returns = [node.lineno for node in ast.walk(tree) if isinstance(node, ast.Return)]
    return first + returns[0] - 1 if len(returns) == 1 else None
