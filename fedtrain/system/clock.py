"""The clock by which every deadline is measured. A test can put a faster one in its place."""

import time

now = time.monotonic
