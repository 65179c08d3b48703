"""Task and profile files: their schemas, and how they are found and read."""
