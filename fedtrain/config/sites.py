"""Options of `invite`, `serve` and `join`. They are not part of a run's Config."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping

from fedtrain.config.common import READING_OPTIONS
from fedtrain.config.options import POSITIVE, Option, boolean, integer, names, number, option, text

INVITE_OPTIONS = ("federation", "address", "sites", "revoke", "renew")
SERVE_OPTIONS = (
    "federation", "listen", "min_sites", "round_timeout", "wait_timeout", "secure_aggregation",
)  # fmt: skip
JOIN_OPTIONS = (
    "invitation", "site_dir", "min_count", "share_values", "min_sites", "secure_aggregation",
    "wait_timeout", "yes", "stay", "max_epsilon",
)  # fmt: skip

# These options of a run may name code. A site gives its own copy, and only digests travel.
SITES_OWN_CODE = ("model", "algorithm", "loss", "metrics")
# Each site sets these options of a run for itself.
SITES_OWN_OPTIONS = (
    "data", "test_data", "validation_data", "ignore_columns", *READING_OPTIONS, *SITES_OWN_CODE,
    "text_encoder", "text_revision", "text_pooling", "subject_column", "delta",
)  # fmt: skip


@dataclasses.dataclass(frozen=True, kw_only=True)
class SiteSettings:
    """Real sites"""

    federation: str = option(
        None,
        text,
        "The coordinator's folder of keys and invitations. With it, describe, evaluate and sweep "
        "run across its sites.",
    )
    address: str | None = option(
        None, text, "For the first invite, the HOST:PORT at which the sites reach the coordinator."
    )
    sites: tuple[str, ...] = option((), names, "For invite, the names of the sites to add.")
    revoke: tuple[str, ...] = option((), names, "For invite, the sites to shut out from now on.")
    renew: bool = option(
        False, boolean, "For invite, make a new certificate, and a new invitation for every site."
    )
    listen: str | None = option(
        None, text,
        "For serve, the HOST:PORT to listen on, where a router forwards the invitations' address "
        "to it. Default: that address.",
    )  # fmt: skip
    min_sites: int | None = option(
        None, integer,
        "For serve and join, the fewest sites in a total. Only with fewer than all can a run start "
        "or continue without a site, or sample them. Default: all.",
        within=POSITIVE,
    )  # fmt: skip
    round_timeout: float = option(
        600.0, number,
        "For serve, the seconds after which a site is left out of a round, if --min_sites allows.",
        within=POSITIVE,
    )  # fmt: skip
    wait_timeout: float = option(
        3600.0, number,
        "The seconds for which serve waits for enough sites, and join for the coordinator.",
        within=POSITIVE,
    )  # fmt: skip
    secure_aggregation: bool = option(
        True, boolean,
        "Mask every sum, so that the coordinator sees only totals over three sites or more. To go "
        "without, serve and every join must all set it to false.",
    )  # fmt: skip
    invitation: str = option(None, text, "For join, the site's file from invite.")
    site_dir: str = option(
        "site", text, "For join, the folder for the models, the audit log and the site's state."
    )
    min_count: int = option(
        5, integer,
        "For join, the fewest subjects of which the site names a value or lets a sum be seen.",
        within=POSITIVE,
    )  # fmt: skip
    share_values: tuple[str, ...] = option(
        (), names,
        "For join, the columns with more than 12 categories, or with a text's vocabulary, whose "
        "common values the site may name.",
    )  # fmt: skip
    max_epsilon: float | None = option(
        None, number,
        "For join, the site's privacy budget for each row, over all the studies of its --site_dir. "
        "It then refuses a study that would pass it, or that lacks --privacy_unit=row.",
        within=POSITIVE,
    )  # fmt: skip
    yes: bool = option(False, boolean, "For join, take part without asking on the terminal.")
    stay: bool = option(
        False, boolean, "For join, take part in one study after another until it is stopped."
    )


SITE_OPTIONS: dict[str, Option] = {
    field.name: field.metadata["option"] for field in dataclasses.fields(SiteSettings)
}


def set_apart(
    options: Mapping[str, object], wanted: Iterable[str]
) -> tuple[SiteSettings, dict[str, object]]:
    """Returns the `wanted` options as settings, and the others as they are. None means unset."""
    others = {name: value for name, value in options.items() if value is not None}
    given = {n: SITE_OPTIONS[n].checked(n, others.pop(n)) for n in wanted if n in others}
    return SiteSettings(**given), others  # type: ignore[arg-type]


# `describe` and `evaluate` take these options of a run, beside --data or --federation.
DESCRIBE_OPTIONS = (
    "run_dir", "label", "event_column", "event_value", "subject_column", "ignore_columns",
    "categorical_columns", "numeric_columns", "text_columns", "client_column", "partition",
    "privacy_unit", "target_epsilon", "delta", "noise_seed",
    *(name for name in READING_OPTIONS if name != "accept_differences"),
)  # fmt: skip
EVALUATE_OPTIONS = (
    "label", "label_map", "event_column", "event_value", "exposure_column", "loss", "metrics",
    "client_column", "partition", "subject_column", *READING_OPTIONS,
)  # fmt: skip
