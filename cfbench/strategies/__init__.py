"""Replacing the selected units, and the search for the first flip."""
