"""From settings to a plan, and from a plan through the pipeline to results."""
