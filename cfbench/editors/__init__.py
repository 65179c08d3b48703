"""Language models that rewrite spans of a text toward a label."""
