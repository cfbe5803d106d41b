"""Everything that knows an earlier format of what users have stored.

Each file takes one kind of stored thing from format 1 to 2 and on to today's, when it is opened.
That happens in memory or in a copy, so the original stays as it is. Where a stored model's weights
fit the way in which its release read files, `reading.py` has them read in that way again.
"""
