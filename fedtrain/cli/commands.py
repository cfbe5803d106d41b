"""What each command does. The imports are local so that help and flag errors answer at once."""

from __future__ import annotations

import contextlib
import itertools
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import fedtrain
from fedtrain.cli import console, reference
from fedtrain.cli.flags import Request
from fedtrain.config import Config
from fedtrain.errors import RunError, UserError, listing

if TYPE_CHECKING:
    import pandas as pd


def run(request: Request) -> None:
    _COMMANDS[request.command](request)


def _print_json(content: object) -> None:
    console.show(json.dumps(content, indent=1, allow_nan=False))


def _train(request: Request) -> None:
    from fedtrain.reports import drawing

    config = Config.from_options(**request.options)
    with drawing.helper():
        _show_training(request, lambda progress: fedtrain.create_trainer(config, [progress]).fit())


def _serve(request: Request) -> None:
    _show_training(request, lambda bar: fedtrain.serve(callbacks=[bar], **request.options))


def _show_training(request: Request, train: Callable[[fedtrain.Callback], fedtrain.Result]) -> None:
    from fedtrain.cli.progress import Progress

    # What a user's model prints is not the result.
    with contextlib.closing(Progress()) as progress, contextlib.redirect_stdout(sys.stderr):
        result = train(progress)
    if request.extras.get("json"):
        _print_json({**result.summary, "run_dir": str(result.run_dir)})
    else:
        console.print_result(result)


def _invite(request: Request) -> None:
    if invitations := fedtrain.invite(**request.options):
        console.show(console.table(invitations.items()))
        print("Each file holds a secret key. Hand it to its site, and no other.", file=sys.stderr)
    if request.options.keys() & {"revoke", "renew"}:
        print("The revoked keys no longer count, also in a run that is under way.", file=sys.stderr)


def _join(request: Request) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        export = fedtrain.join(**request.options)
    console.show("The run has ended." + f" The latest model is in {export}." * export.exists())


def _describe(request: Request) -> None:
    console.print_description(fedtrain.describe(**request.options, **request.extras))


def _evaluate(request: Request) -> None:
    group_by, output = map(request.extras.get, ("group_by", "output"))
    with contextlib.redirect_stdout(sys.stderr):
        test = fedtrain.evaluate(**request.options, group_by=group_by, output=output)
    if output:
        print(f"The summary and the report are in {output}.", file=sys.stderr)
    if request.extras.get("json"):
        _print_json({"test": test} | ({"groups": test["groups"]} if "groups" in test else {}))
    else:
        console.print_metrics(test)


def _predict(request: Request) -> None:
    from fedtrain.data import readers
    from fedtrain.runs import spreadsheet

    options, output = dict(request.options), request.extras.get("output")
    if output and Path(output).resolve() in readers.files_of(options["data"]):
        raise UserError("--output would overwrite --data; choose another file.")
    kept, at_times = (request.extras.get(name, ()) for name in ("keep_columns", "at_times"))
    model = fedtrain.load_model(options.pop("run_dir"))
    parts = model.predict_in_parts(keep_columns=kept, at_times=at_times, **options)
    # Bad data is refused before any writing.
    predictions: Iterable[pd.DataFrame] = itertools.chain([next(parts)], parts)
    if output and Path(output).suffix.lower() == ".npy":
        return _write_masks(Path(output), predictions, model.schema.task.label_kind == "mask", kept)
    if model.schema.task.label_kind == "mask":
        print("For the masks themselves, give an --output that ends in .npy.", file=sys.stderr)
        predictions = (part.drop(columns="prediction") for part in predictions)
    if output:
        with spreadsheet.writing(Path(output)):
            spreadsheet.write_csv(Path(output), predictions)
    else:
        for piece in spreadsheet.csv_pieces(predictions):
            console.show(piece, end="")


def _write_masks(path: Path, parts: Iterable[pd.DataFrame], has_masks: bool, kept: object) -> None:
    import numpy as np

    from fedtrain.runs import spreadsheet, storage

    if not has_masks or kept:
        raise UserError("An --output in .npy is for a segmentation's masks alone; use a .csv file.")
    masks = np.stack([mask for part in parts for mask in part["prediction"]])
    with spreadsheet.writing(path), storage.replacing(path) as file:
        np.save(file, masks)


def _export(request: Request) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        model = fedtrain.load_model(**request.options)
        path = model.export(request.extras["format"], request.extras["output"])
    console.show(f"Wrote {path}, which agrees with the SavedModel.")


def _sweep(request: Request) -> None:
    from fedtrain.cli.progress import Progress

    progress = Progress(describes_data=False)
    with contextlib.closing(progress), contextlib.redirect_stdout(sys.stderr):
        comparison = fedtrain.sweep(
            request.extras.get("grid", {}),
            settings=request.extras.get("settings", ()),
            callbacks=[progress],
            **request.options,
        )
    _print_comparison(comparison, request)
    folder = comparison.runs[0][0].run_dir.parent
    print(f"Runs, table and curves: {folder}", file=sys.stderr)
    if failed := [path.name for path in comparison.failures]:
        raise RunError(f"{len(failed)} run(s) failed, as told above: {listing(failed)}.")


def _compare(request: Request) -> None:
    layout = {name: v for name, v in request.extras.items() if name not in ("output", "json")}
    comparison = fedtrain.compare(request.paths, **request.options, **layout)
    if output := request.extras.get("output"):
        print("Wrote", *comparison.save(output), file=sys.stderr)
    _print_comparison(comparison, request)


def _print_comparison(comparison: fedtrain.Comparison, request: Request) -> None:
    if request.extras.get("json"):
        rows = json.loads(comparison.table.to_json(orient="records", double_precision=15))
        for row, runs in zip(rows, comparison.runs, strict=True):
            row["run_dirs"] = [str(run.run_dir) for run in runs]
        failures = {str(path): message for path, message in comparison.failures.items()}
        _print_json({"table": rows, "failures": failures})
    else:
        console.show(console.table(comparison.as_text()))


_COMMANDS = {
    "train": _train,
    "describe": _describe,
    "evaluate": _evaluate,
    "predict": _predict,
    "export": _export,
    "sweep": _sweep,
    "compare": _compare,
    "invite": _invite,
    "serve": _serve,
    "join": _join,
    "help": lambda request: console.show(reference.help_text()),
    "version": lambda request: console.show(f"fedtrain {fedtrain.__version__}"),
}
