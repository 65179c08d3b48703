"""The leaderboard's suites, shipped as cfbench.suites."""
