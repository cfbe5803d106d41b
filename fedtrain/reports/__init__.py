"""Summaries, pages, charts and comparisons."""
