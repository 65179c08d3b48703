"""What an attribution method is given, and how methods are found and run."""
