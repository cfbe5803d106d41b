"""The questions of privacy per row. Each client adds its own noise to every answer."""
