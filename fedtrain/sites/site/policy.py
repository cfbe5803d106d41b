"""What a site agrees to. It trusts its own flags, and nothing that it is sent."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

from fedtrain.config import Config
from fedtrain.config.sites import SITES_OWN_CODE, SiteSettings
from fedtrain.data.defaults import with_pinned_encoder
from fedtrain.data.schema import Schema
from fedtrain.errors import UserError, listing, printable
from fedtrain.federation.base import Refused
from fedtrain.runs.identity import is_code
from fedtrain.sites import terms
from fedtrain.sites.messages import Setup, Terms
from fedtrain.version import __version__

_HELD_OUT_FILES = ("validation_data", "test_data")
_OF_THE_ENCODER = ("text_revision", "text_pooling")


@contextlib.contextmanager
def refusing(code: str) -> Iterator[None]:
    """Gives a code to the errors that have none."""
    try:
        yield
    except Refused:
        raise
    except UserError as error:
        raise Refused(str(error), code) from error


class Policy:
    def __init__(self, own: Mapping[str, object], settings: SiteSettings) -> None:
        """`own` has the options of a run that were given to `join`."""
        config = with_pinned_encoder(Config.from_options(**own))
        pinned = {"text_revision": config.text_revision, "text_pooling": config.text_pooling}
        self.ignored_columns = config.ignore_columns
        self._own = {n: v for n, v in {**own, **pinned}.items() if n != "ignore_columns"}
        self._digests = terms.digests_of(config)
        self._settings = settings

    def config_under(self, asked: Terms) -> Config:
        """Returns the site's config for a study, or refuses one that its own flags do not allow."""
        if asked.version != __version__:
            raise Refused(
                f"The coordinator runs fedtrain {printable(asked.version)}, and this site "
                f"{__version__}; install the same.",
                "version",
            )
        self._check_protection(asked)
        unwanted = [n for n, v in asked.options.items() if n not in terms.SENT or is_code(n, v)]
        if unwanted:
            raise Refused(
                f"The coordinator sent the option(s) {listing(unwanted)}, which a site never takes "
                "from it.",
                "option",
            )
        own = dict(self._own)
        for name in (*SITES_OWN_CODE, "text_encoder"):
            # A site that stays may have been given code for another study.
            if name not in asked.digests and (self._settings.stay or asked.has_successor):
                own = {
                    n: v
                    for n, v in own.items()
                    if n not in (name, *_OF_THE_ENCODER * (name == "text_encoder"))
                }
            else:
                self._check_own_copy(name, asked)
        with refusing("option"):
            options = {**asked.options, **own}
            if self._own.get("validation_data") is not None:
                options.pop("validation_fraction", None)
            if asked.purpose != "train":  # All the rows of --data are one part.
                options = {n: v for n, v in options.items() if n not in _HELD_OUT_FILES}
                options |= {"validation_fraction": 0, "test_fraction": 0}
            config = Config.from_options(**options).resolved()
            return dataclasses.replace(
                config,
                engine="compiled" if config.federated else config.engine,
                purpose=asked.purpose,
                group_by=asked.group_by,
                accept_differences=(*config.accept_differences, *asked.accepted),
            )

    @staticmethod
    def check_private(setup: Setup) -> None:
        """Refuses a setup under which a row would count twice, or decide what is public."""
        types, sent = setup.types, setup.encoding
        schema = sent and Schema.from_dict(sent.encoding)
        found = {
            "evaluate": setup.terms.purpose == "evaluate",
            "an earlier release's way of reading": setup.terms.conventions,
            "leaving rows out by their values": types and (types.classes or types.levels),
            "a test on the training rows": sent and sent.scores_training_rows,
            "an exact encoding": schema
            and (schema.window or schema.mean_weight or not schema.is_noisy),
        }
        for name in filter(found.get, found):
            raise Refused(f"Privacy per row does not hold with {name}.", "noise")

    def _check_protection(self, asked: Terms) -> None:
        """Refuses a study that is weaker than this site's own flags."""
        if self._settings.secure_aggregation and not asked.secure_aggregation:
            raise Refused(
                "The study does not mask its sums, so the coordinator would see this site's own. "
                "To accept that, join with --secure_aggregation=false.",
                "masking",
            )
        if self._settings.secure_aggregation and asked.options.get("client_effects"):
            raise Refused(
                "--client_effects shows this site's own sums. To accept that, join with "
                "--secure_aggregation=false.",
                "masking",
            )
        leaves_sites_out = (
            asked.options.get("test_clients") or asked.options.get("split") == "clients"
        )
        if leaves_sites_out and not self._settings.min_sites:
            raise Refused(
                "The study holds whole sites out, so a total may be that of one tested site. To "
                f"accept that, join with --min_sites={asked.min_sites}.",
                "min_sites",
            )
        if asked.min_sites < (needed := self._settings.min_sites or asked.sites):
            raise Refused(
                f"A total of this study may hold as few as {asked.min_sites} sites, and this site "
                f"needs {needed}. Two totals that differ by one site give that site's part away. "
                f"To accept that, join with --min_sites={asked.min_sites}.",
                "min_sites",
            )

    def _check_own_copy(self, name: str, asked: Terms) -> None:
        ours, theirs, given = self._digests.get(name), asked.digests.get(name), self._own.get(name)
        if theirs and not ours:
            problem = (
                f"The run has its own --{name}, and a site runs no code that it is sent. Get a "
                f"copy from the coordinator, read it, and give it to join as --{name}."
            )
        elif theirs and ours != theirs:
            problem = f"--{name} differs from the coordinator's; get the same copy."
        elif not theirs and given is not None and (ours or given != asked.options.get(name)):
            problem = f"The run does not use this --{name}; remove it, or ask the coordinator."
        else:
            return
        raise Refused(problem, "code", name)
