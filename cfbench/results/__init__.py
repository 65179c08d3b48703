"""Records, their files, and every figure that is computed from them. Nothing here imports torch."""
