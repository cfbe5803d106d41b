"""Which of a run's options go from the coordinator to its sites, and in what form."""

from __future__ import annotations

import dataclasses
import json

from fedtrain.config import Config
from fedtrain.config.common import OptimizerSettings, SequenceSettings
from fedtrain.config.sites import SITES_OWN_CODE, SiteSettings
from fedtrain.data.defaults import text_encoder_of
from fedtrain.data.schema import conventions_in_force
from fedtrain.data.tables import sentences
from fedtrain.runs.identity import is_code
from fedtrain.sites.messages import Terms
from fedtrain.system import fingerprints, refusals
from fedtrain.version import __version__

# A site takes no other option from its coordinator. None of these can name a file or any code,
# except for the model and the algorithm, which travel only where they are built in.
SENT = (
    "backend", "seed", "data_seed", "label", "task", "validation_fraction", "test_fraction",
    "ignore_columns", "categorical_columns", "numeric_columns", "text_columns",
    "label_map", "input_shape",
    "weight_column", "subject_column", "split", "folds", "fold", "test_clients",
    "event_column", "event_value", "exposure_column",
    "missing", "reference", "client_effects", "ridge", "num_buckets",
    *(field.name for field in dataclasses.fields(SequenceSettings)),
    "baselines", "threshold", "early_stopping", "select_by", "eval_every", "positive_class",
    "model", "hidden_units", "dropout",
    *(field.name for field in dataclasses.fields(OptimizerSettings)),
    "fast_paths", "rounds", "clients_per_round", "local_epochs", "local_steps",
    "proximal_strength", "weighting", "stragglers", "straggler_policy",
    "algorithm", "algorithm_args", "local_layers", "adaptive_mu",
    "update_clip_norm", "faulty_clients", "fault", "fault_scale", "finetune_epochs",
    "privacy_unit", "noise_multiplier", "target_epsilon", "delta", "sampling_rate",
    "profile_share", "classes",
)  # fmt: skip
# A study that trains nothing needs only these of them.
_WITHOUT_TRAINING = (
    "label", "task", "label_map", "event_column", "event_value", "exposure_column",
    "ignore_columns", "categorical_columns", "numeric_columns", "text_columns", "input_shape",
    *(field.name for field in dataclasses.fields(SequenceSettings)),
    "subject_column", "model", "hidden_units", "dropout", "privacy_unit", "target_epsilon", "delta",
)  # fmt: skip


def digests_of(config: Config) -> dict[str, str]:
    """Returns a digest for each option that names a user's code or a text encoder."""
    digests = {
        name: fingerprints.fingerprint(value, f"--{name}")
        for name in SITES_OWN_CODE
        if (value := getattr(config, name)) is not None and is_code(name, value)
    }
    if encoder := text_encoder_of(config):
        digests["text_encoder"] = sentences.load(*encoder).cache_key
    return digests


def terms_of(
    config: Config, settings: SiteSettings, study: str, sites: int, has_successor: bool
) -> Terms:
    digests = digests_of(config)
    sent = SENT if config.purpose == "train" else _WITHOUT_TRAINING
    options = {n: v for n, v in config.applicable().items() if n in sent and n not in digests}
    if not config.test_clients:  # Even an empty list would conflict with a site's --test_data.
        options.pop("test_clients", None)
    return Terms(
        version=__version__,
        study=study,
        options=json.loads(json.dumps(options)),
        digests=digests,
        secure_aggregation=settings.secure_aggregation,
        sites=sites,
        min_sites=settings.min_sites or sites,
        purpose=config.purpose,
        group_by=config.group_by,
        accepted=config.accept_differences * (config.purpose == "evaluate"),
        has_successor=has_successor,
        has_begun=refusals.are_waived(),
        conventions=conventions_in_force(),
    )
