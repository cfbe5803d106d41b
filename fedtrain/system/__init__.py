"""Helpers for the operating system and for users' code: signals, processes, seeds and loading."""
