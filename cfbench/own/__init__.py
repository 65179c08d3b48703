"""A task made from a user's model and file, in place of a task file."""
