"""Methods that were tried and have not earned a place among the built-in ones."""
