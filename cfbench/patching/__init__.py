"""Changing how a model computes for the length of a block, by hooks that copy none of its code."""
