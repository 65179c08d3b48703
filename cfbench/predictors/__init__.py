"""The model that is explained, behind one interface."""
