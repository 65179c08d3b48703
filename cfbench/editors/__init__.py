"""Editors: language models that rewrite the selected spans of a text toward another label. Start at base.py."""
