"""What a run still has to do, what it will download, and how long it will take."""
