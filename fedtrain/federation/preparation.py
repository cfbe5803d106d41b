"""Prepares a run's data: the clients type their rows, and a schema is fitted to their totals."""

from __future__ import annotations

import dataclasses
import logging

from fedtrain.config import Config, scopes
from fedtrain.data import defaults
from fedtrain.data.frequencies import Frequency
from fedtrain.data.reading import Reading
from fedtrain.data.rows import fit_task
from fedtrain.data.schema import Schema, conventions_in_force
from fedtrain.data.statistics import DataStatistics
from fedtrain.data.tables import data_warnings
from fedtrain.errors import UserError, listing
from fedtrain.federation import histograms
from fedtrain.federation.base import DataTypes, Federation
from fedtrain.federation.private import profile
from fedtrain.federation.private.stored import StoredProfile
from fedtrain.federation.statistics import pooled_statistics
from fedtrain.migrations import reading
from fedtrain.privacy import budget
from fedtrain.privacy.budget import BudgetSettings
from fedtrain.privacy.defaults import Planning
from fedtrain.runs import identity
from fedtrain.runs.directory import RunDirectory
from fedtrain.serving import exported
from fedtrain.system import kernels
from fedtrain.tasks import TASKS, thresholds

log = logging.getLogger(__name__)


def prepare(federation: Federation, config: Config, run: RunDirectory | None = None) -> None:
    """Gives the federation its schema and study, and its config with every default resolved.

    TensorFlow is not loaded, unless a user's model must be asked how it takes uint8 values.
    """
    folder = exported.find(config.warm_start) if config.warm_start else None
    earlier = exported.read_schema(folder) if folder else None
    if not federation.resume(config, earlier, run):
        with reading.for_warm_start(earlier):
            _fit_schema(federation, config, earlier, run)
    if folder:
        fingerprint = federation.study.fingerprint + exported.digest(folder)
        federation.study = dataclasses.replace(federation.study, fingerprint=fingerprint)
    kernels.choose_kernels(config.model, federation.schema.input_shape)
    if config.protects_rows:
        sizes = federation.training_sizes()
        planning = Planning(Planning(federation.config, sizes).with_length(), sizes)
        federation.config = config = planning.with_step_size(federation.schema)
        budget.check_target(config.select(BudgetSettings), sizes.values(), config.rounds)
    federation.config = defaults.with_step_size(federation.config, federation.schema)


def _fit_schema(
    federation: Federation, config: Config, earlier: Schema | None, run: RunDirectory | None
) -> None:
    types, of_files = federation.type_rows(config, earlier)
    if config.protects_rows and run and (stored := StoredProfile.of(run)):
        manifest = run.stored_identity()  # A schema of other flags might not fit the rows.
        known = identity.identity(federation.config, "")["settings"]
        run.check_same_run({**manifest, "settings": manifest["settings"] | known})
        profile.plan(federation, types, ())
        federation.encode_rows(stored.schema, stored.labels)  # To ask again would spend again.
        return
    gather = profile.statistics if config.protects_rows else pooled_statistics
    statistics = gather(federation, types, () if earlier else tuple(types.columns))
    config = federation.config
    statistics = _with_quantiles_of_the_label(federation, statistics)
    if earlier:
        schema = _continued(earlier, types, statistics, config)
    else:
        schema = _new_schema(statistics, of_files.frequency, config)
    if config.is_exact_fit:
        schema = _for_exact_fit(federation, schema)
    # These belong to this run, even if its encoding is that of an earlier one.
    schema = dataclasses.replace(
        schema,
        task=thresholds.before_training(schema.task, config.threshold).for_inputs(
            schema.input_shape
        ),
        inputs=types.inputs,
        mean_weight=statistics.weights.mean.item() if statistics.weights.count else 0.0,
        conventions=conventions_in_force(),
        identifiers=types.identifiers,
        had_query=bool(config.query),
        had_complete_rows=config.needs_complete_rows,
        reading=of_files.reading,
        label_format=of_files.label_format,
        time_formats={**schema.time_formats, **of_files.time_formats},
    )
    if config.protects_rows:
        schema = profile.without_quoted_cells(dataclasses.replace(schema, is_noisy=True))
    if window := schema.window:
        has_own_loss = config.loss or config.model_fn or config.step_fn
        window = dataclasses.replace(
            window, has_relative_errors=window.is_relative and not has_own_loss
        )
        schema = dataclasses.replace(schema, window=window)
    if schema.dtype == "uint8":
        schema = dataclasses.replace(schema, scales_bytes=not _takes_tokens(config, schema))
    if schema.task.reconstructs:  # TensorFlow makes its labels.
        kernels.choose_kernels(config.model, schema.input_shape)
    federation.encode_rows(schema, statistics.labels)
    data_warnings.warn_of_weak_columns(schema)


def _with_quantiles_of_the_label(federation: Federation, found: DataStatistics) -> DataStatistics:
    levels, moments = TASKS[federation.config.task].quantile_levels, found.labels.moments
    if not levels or federation.config.is_exact_fit or federation.config.protects_rows:
        return found
    label = histograms.Variable(moments.mean[0], moments.variance[0] ** 0.5, "label")
    quantiles = histograms.find(federation, [label])[0].cuts(levels, federation.min_count)
    return dataclasses.replace(found, labels=dataclasses.replace(found.labels, quantiles=quantiles))


def _for_exact_fit(federation: Federation, schema: Schema) -> Schema:
    """Returns the schema with the task's exact model, and with the steps of --num_buckets."""
    task, buckets = schema.task.for_exact_fit(), federation.config.num_buckets
    task.likelihood()  # This refuses a task that has none.
    stepped = [c for c in schema.columns if buckets and c.kind == "number" and not c.is_constant]
    if buckets and not stepped:
        raise UserError("--num_buckets would be ignored: no column holds numbers. Remove it.")
    variables = [histograms.Variable(c.mean, c.scale, column=c.name) for c in stepped]
    steps = {
        column.name: found.steps(buckets, federation.min_count)
        for column, found in zip(stepped, histograms.find(federation, variables), strict=True)
    }
    columns = tuple(dataclasses.replace(c, steps=steps.get(c.name, ())) for c in schema.columns)
    return dataclasses.replace(schema, task=task, columns=columns)


def _new_schema(statistics: DataStatistics, frequency: Frequency | None, config: Config) -> Schema:
    """Fits the task and the encoding. `frequency` is that of a forecast's rows."""
    task = fit_task(statistics.labels, config, standardise=bool(statistics.columns))
    schema = Schema.fit(statistics, task, defaults.text_encoder_of(config))
    if not config.window:
        return schema
    assert frequency is not None
    labels = config.select(Reading).labels_among(statistics.columns)
    return schema.with_window(config.window, frequency, statistics, labels)


def _continued(
    earlier: Schema, types: DataTypes, statistics: DataStatistics, config: Config
) -> Schema:
    """Returns a warm start's schema, with a new task if the training labels do not fit its own."""
    columns = tuple(column.continued(types.columns[column.name]) for column in earlier.columns)
    task, labels = earlier.task, statistics.labels
    if config.task == task.name and task.can_predict(labels) and task.label_names == labels.names:
        task = task.with_positive_class(config.positive_class)
    else:
        task = fit_task(labels, config, standardise=earlier.is_table).reading(earlier.tokenizer)
        task = task.for_inputs(earlier.input_shape)
        was, now = (
            listing(t.classes) or f"{t.num_outputs} number(s)" for t in (earlier.task, task)
        )
        log.warning(
            "The --warm_start run predicts %s, and this one %s. So its body is kept, under a new "
            "head. If the classes only have other names, match them with --label_map.",
            was, now,
        )  # fmt: skip
    window = earlier.window
    if window and (config.label != earlier.reading["label"] or task is not earlier.task):
        window = dataclasses.replace(window, is_relative=False)  # That was for the earlier label.
    return dataclasses.replace(earlier, columns=columns, task=task, window=window)


def _takes_tokens(config: Config, schema: Schema) -> bool:
    """Whether uint8 examples are tokens to the model, and not pixels."""
    if config.model in scopes.MODELS or config.feature_columns is not None:
        return False
    kernels.choose_kernels(config.model, schema.input_shape)  # That must precede TensorFlow.
    from fedtrain.models import ModelSettings, inspection, new_model

    return inspection.takes_tokens(new_model(config.select(ModelSettings), schema), schema.shape)
