"""Planted shortcuts: tasks whose truly important words are known."""
