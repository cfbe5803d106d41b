"""What the operating system and the user's own files give: signals, processes, seeds and code."""
