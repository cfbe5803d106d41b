"""Prints results to stdout and log messages to stderr."""

from __future__ import annotations

import contextlib
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from fedtrain.errors import RunError, printable
from fedtrain.reports import baselines, evaluation_page, privacy, regressions
from fedtrain.reports.description_page import Description
from fedtrain.reports.names import (
    by_model,
    heading,
    in_words,
    main_metrics,
    main_spread,
    test_heading,
)
from fedtrain.runs.result import Result
from fedtrain.tasks.metrics import figure

_MOST_CLASSES_SHOWN, _MOST_ROWS_SHOWN, _MOST_LINES_SHOWN = 12, 20, 60


def table(rows: Iterable[Sequence[object]]) -> str:
    """Formats rows as aligned plain text, which reads the same in a terminal and a log."""
    cells = [[printable(figure(value)) for value in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    padded = (
        [c + " " * (w - cell_len(c)) for c, w in zip(row, widths, strict=True)] for row in cells
    )
    return "\n".join("  " + "  ".join(row).rstrip() for row in padded)


def show(text: str, end: str = "\n") -> None:
    """Prints to stdout, and raises a RunError if the text cannot be written in full."""
    if sys.stdout is None:
        raise RunError("Cannot write the result: standard output is closed.")
    try:
        print(text, end=end, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise RunError(f"Cannot write the result to standard output: {error.strerror}.") from None


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Standard error is looked up each time, because a progress bar replaces it.
        print(prefix + record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def logging_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("fedtrain"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def print_metrics(metrics: dict[str, Any], title: str = "Test metrics") -> None:
    if not metrics["num_examples"]:
        show("No test set.")
        return
    figures = {name: value for name, value in metrics.items() if not isinstance(value, dict | list)}
    rows = [(name, value) for name, value in figures.items() if name != "positive_class"]
    if metrics.get("positive_class") is not None:
        rows.append(("positive_class", str(metrics["positive_class"])))
    intervals = metrics["intervals"] if isinstance(metrics.get("intervals"), dict) else {}
    ranges = {name: " to ".join(map(figure, ends)) for name, ends in intervals.items()}
    title = f"{title}, with 95% intervals" if ranges else title
    show(f"{title}\n{table((name, value, ranges.get(name, '')) for name, value in rows)}")
    if groups := metrics.get("groups"):
        show(f"Each group, with 95% intervals\n{table(evaluation_page.side_by_side(groups))}")
    classes = list(metrics.get("per_class", ()))
    if "confusion_matrix" not in metrics:
        each = list((metrics.get("per_class") or metrics.get("per_target", {})).items())
        if 0 < len(each) <= _MOST_ROWS_SHOWN:
            keys = [key for key in each[0][1] if key not in ("tp", "fp", "tn", "fn")]
            body = [[name[:30], *(scores[key] for key in keys)] for name, scores in each]
            show(f"Each label\n{table([['', *keys], *body])}")
    elif 0 < len(classes) <= _MOST_CLASSES_SHOWN:
        names = [name[:20] for name in classes]
        body = [[name, *row] for name, row in zip(names, metrics["confusion_matrix"], strict=True)]
        show(f"Confusion matrix (rows are true classes)\n{table([['', *names], *body])}")


def _print_privacy(figures: dict[str, Any] | None) -> None:
    if figures:
        show(f"Privacy\n{table(item for item in figures.items() if item[0] != 'clients')}")
    if figures and "clients" in figures:
        show(table(privacy.by_client(figures, _MOST_ROWS_SHOWN)))


def print_description(description: Description) -> None:
    lines = description.table_1
    more = "\n  The report has the other rows." * (len(lines) > _MOST_LINES_SHOWN)
    show(f"Table 1\n{table(lines[:_MOST_LINES_SHOWN])}{more}")
    _print_privacy(description.summary["privacy"])
    names = [
        "report.html",
        "description.csv",
        *["survival.csv"] * (description.survival is not None),
    ]
    show(f"Files\n{table([description.run_dir / name] for name in names)}")


def print_result(result: Result) -> None:
    summary = result.summary
    if fit := summary.get("fit"):
        terms = table(regressions.table(fit, _MOST_LINES_SHOWN))
        more = "\n  coefficients.csv has the others." * (
            len(fit["coefficients"]) > _MOST_LINES_SHOWN
        )
        show(f"{heading(fit['model'])}\n{terms}{more}\n{printable(regressions.method(fit))}")
    print_metrics(main_metrics(summary), test_heading(summary, "metrics"))
    if spread := summary["per_client"]:
        rows = [("", *main_spread(spread))]
        rows += [(name, *figures.values()) for name, figures in by_model(spread).items()]
        show(f"{test_heading(summary, spread['metric'])} per client\n{table(rows)}")
    if summary.get("baselines"):
        joined = table(baselines.table(summary, _MOST_ROWS_SHOWN))
        show(f"Is joining worth it? {test_heading(summary, spread['metric'])}\n{joined}")
        if verdict := baselines.verdict(summary, _MOST_ROWS_SHOWN):
            show(verdict)
    if bounds := summary.get("approximate"):
        within = (f"the {in_words(name)} is within {bound:.1g}" for name, bound in bounds.items())
        show(f"The sites bin their scores, so {' and '.join(within)}.")
    if summary.get("personal_models"):
        show("The validation and the test score each row with its client's personal model.")
    if local := summary.get("local_layers"):
        names = printable(", ".join(local["names"]))
        show(f"Local layers: {names}. The export holds {local['export_holds']}.")
    _print_privacy(summary["privacy"])
    entries = {
        "run": "",
        "model": "export",
        **({"estimates": "coefficients.csv"} if fit else {}),
        "records": "metrics.jsonl",
        "report": "report.html",
        "curves": "tensorboard",
    }
    show(f"Files\n{table((name, result.run_dir / entry) for name, entry in entries.items())}")
