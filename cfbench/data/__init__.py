"""From a task's data set to examples."""
