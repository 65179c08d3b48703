"""The same attributions, computed by other libraries at their best settings."""
