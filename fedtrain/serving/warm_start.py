"""What a run takes over from the run that --warm_start names."""

from __future__ import annotations

from collections.abc import Iterator

from fedtrain.data.schema import Schema
from fedtrain.serving import exported


def needs_new_head(run_dir: str, schema: Schema) -> bool:
    """Whether this run predicts something else than the earlier one did."""
    ours, earlier = schema.task, exported.read_schema(exported.find(run_dir)).task
    return not ours.has_the_outputs_of(earlier)


def problems(
    run_dir: str, is_private: bool, is_estimator: bool, has_columns: bool
) -> Iterator[str]:
    """Yields the reasons why this run cannot start from the weights in `run_dir`.

    Args:
      run_dir: the run that --warm_start names.
      is_private: whether this run adds noise for differential privacy.
      is_estimator: whether this run has --backend=estimator.
      has_columns: whether this run has --feature_columns.
    """
    notes = exported.read_notes(run_dir)
    if is_private and notes.private:
        yield (
            f"--warm_start names {run_dir}, whose weights have already spent a privacy budget that "
            "this run's epsilon would leave out. Continue that run with more --rounds instead."
        )
    if not is_estimator and exported.read_weights(run_dir).get("names"):
        yield (
            f"--warm_start names {run_dir}, which has weights for --crosses, --num_buckets or "
            "--embedding_width that only --backend=estimator can take."
        )
    if is_estimator and any(c.steps for c in exported.read_schema(exported.find(run_dir)).columns):
        yield f"--warm_start names {run_dir}, whose steps --backend=estimator cannot take."
    if notes.feature_columns not in (None, has_columns):
        yield (
            f"--warm_start names {run_dir}, whose weights are for other inputs; give "
            "--feature_columns to both runs, or to neither."
        )
