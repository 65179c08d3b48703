"""Suites, submissions and their review, and the leaderboard's site."""
