"""Turns charts into pictures, in a helper process if a command has started one.

Importing Matplotlib and drawing take a quarter of a short command. The helper does the first while
the run trains, and the second on several cores, beginning while the run exports. So a chart is put
together without Matplotlib, as a list of the calls that draw it.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import contextvars
import dataclasses
import functools
import gc
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from operator import methodcaller
from typing import TYPE_CHECKING, cast

from fedtrain.system import kernels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# These are left out, so that the same runs give the same file.
_METADATA = {"png": ["Software"], "pdf": ["Creator", "CreationDate"], "svg": ["Creator", "Date"]}
_MOST_DRAWERS = 4
_helper: contextvars.ContextVar[subprocess.Popen[bytes]] = contextvars.ContextVar("helper")


@dataclasses.dataclass
class Chart:
    """A figure with one set of axes.

    Attributes:
      box: the left, bottom, width and height of the axes, as shares of the figure.
      has_dates: whether the x axis holds times, which get short labels.
    """

    size: tuple[float, float]
    box: tuple[float, float, float, float]
    has_dates: bool = False
    calls: list[methodcaller] = dataclasses.field(default_factory=list)

    @property
    def axes(self) -> Axes:
        """A stand-in for the axes, whose methods record their calls and return nothing."""
        return cast("Axes", _Recorder(self.calls))

    def figure(self) -> Figure:
        from matplotlib import dates, ticker
        from matplotlib.figure import Figure

        figure = Figure(self.size)
        axes = figure.add_axes(self.box)
        for call in self.calls:
            call(axes)
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # It shows 0.2 and 5, and not powers of ten.
                low, high = axis.get_view_interval()
                multiples = (1,) if high > 300 * low else (1, 2, 5) if high > 4 * low else None
                locator = ticker.LogLocator(subs=multiples) if multiples else ticker.AutoLocator()
                axis.set(
                    major_locator=locator,
                    major_formatter="{x:g}",
                    minor_locator=ticker.NullLocator(),
                )
        if self.has_dates:
            ticks = dates.AutoDateLocator(minticks=3, maxticks=6)
            axes.xaxis.set(major_locator=ticks, major_formatter=dates.ConciseDateFormatter(ticks))
        return figure


class _Recorder:
    def __init__(self, calls: list[methodcaller]) -> None:
        self._calls = calls

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args, **keywords: self._calls.append(methodcaller(name, *args, **keywords))


def as_bytes(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        figure.savefig(buffer, format=kind, dpi=100, metadata=dict.fromkeys(_METADATA[kind]))
    return buffer.getvalue()


def has_helper() -> bool:
    return _helper.get(None) is not None


def begin(charts: Sequence[Chart]) -> None:
    """Lets the helper start drawing charts that will later be passed to `as_pngs`."""
    if process := _helper.get(None):
        with contextlib.suppress(OSError):
            _send(process, charts, is_last=False)


def as_pngs(charts: Sequence[Chart]) -> list[bytes]:
    if process := _helper.get(None):
        assert process.stdout
        # If the helper has gone, drawing here either works or shows the cause.
        with contextlib.suppress(OSError, EOFError, pickle.UnpicklingError):
            _send(process, charts, is_last=True)
            return pickle.load(process.stdout)
    return list(map(_as_png, charts))


def _send(process: subprocess.Popen[bytes], charts: Sequence[Chart], is_last: bool) -> None:
    assert process.stdin
    pickle.dump(([pickle.dumps(chart) for chart in charts], is_last), process.stdin)
    process.stdin.flush()


def _as_png(chart: Chart) -> bytes:
    return as_bytes(chart.figure(), "png")


@contextlib.contextmanager
def helper() -> Iterator[None]:
    """Runs a helper process for one report. It ends with this block, or when its input closes."""
    drawers = min(kernels.cores(), _MOST_DRAWERS)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve({drawers})"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,  # Ctrl-C is for the command itself.
    )
    token = _helper.set(process)
    try:
        yield
    finally:
        _helper.reset(token)
        with contextlib.suppress(OSError), process:
            os.killpg(process.pid, signal.SIGKILL)


def serve(drawers: int) -> None:
    """Draws the charts that arrive on standard input. A first one loads the fonts for all forks."""
    _as_png(Chart((1, 1), (0.3, 0.3, 0.5, 0.5)))
    gc.freeze()
    forking = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(drawers, forking) as pool:
        # A chart that was started earlier is recognised by its pickled bytes.
        started = functools.cache(lambda chart: pool.submit(_as_png, pickle.loads(chart)))
        is_last = False
        while not is_last:
            charts, is_last = pickle.load(sys.stdin.buffer)
            pictures = list(map(started, charts))
        pickle.dump([picture.result() for picture in pictures], sys.stdout.buffer)
        sys.stdout.buffer.flush()
