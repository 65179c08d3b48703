"""Results as tables, pages, LaTeX and figures. Nothing here imports torch."""
