"""The built-in attribution methods. Every file here is loaded."""
