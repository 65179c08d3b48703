"""Suites, and the way of a result onto the leaderboard: packing, checking and repeating it."""
