"""Upper bounds on the input, set above what real data needs. docs/limits.md lists them."""

from __future__ import annotations

import dataclasses

from fedtrain.errors import UserError


@dataclasses.dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    remedy: str

    def check(self, amount: float, subject: object) -> None:
        if amount > self.most:
            raise UserError(f"{subject} has more than {self.most:,} {self.unit}; {self.remedy}.")


CLASSES = Limit(2_000, "classes", "check --label, or set --task=regression")
MASK_CLASSES = Limit(256, "classes", "check that each value is a class, and no amount")
COLUMNS = Limit(20_000, "columns", "check the file, or store wide numeric data as .npz")
LINE_CHARACTERS = Limit(16_000_000, "characters in one line", "check that it is a table")
EXAMPLE_VALUES = Limit(64_000_000, "values in one example", "make the examples smaller")
UNPACKED_BYTES = Limit(8 * 2**30, "bytes when unpacked", "split it, or store one file per example")
NESTING = Limit(32, "levels of nesting", "flatten it")
CLIENTS = Limit(10_000_000, "clients", "lower --num_clients")
GROUPS = 100  # These are the values of --group_by.
TERMS = Limit(2_000, "terms", "lower --num_buckets, leave columns out, or use another backend")

# A column with more categories than VOCABULARY is not refused, but hashed into HASH_BUCKETS.
VOCABULARY = 200
HASH_BUCKETS = 1024
TEXT_BUCKETS = 8192
