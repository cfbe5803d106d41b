"""Faster ways to take a client's steps."""
