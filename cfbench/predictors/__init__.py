"""The model being explained, behind one door."""
