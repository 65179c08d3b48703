"""The built-in tasks and profiles."""
