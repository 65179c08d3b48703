"""The leaderboard: static pages, Markdown and downloads, all from the same boards."""
