"""What stands in for the units that a method takes out: a generator's tokens, or another text's."""
