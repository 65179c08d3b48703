"""Records, the figures computed from them, and their files. Nothing here imports torch."""
