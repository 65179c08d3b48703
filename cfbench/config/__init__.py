"""Task files, profile files and the settings of a run."""
