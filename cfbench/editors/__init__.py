"""Language models that rewrite the selected spans of a text."""
