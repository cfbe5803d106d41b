"""The commands that train nothing: `describe` and `evaluate`, on one file or across sites."""
