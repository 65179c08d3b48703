"""Checking the files that users bring, without running a benchmark."""
