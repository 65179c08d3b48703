"""The built-in attribution methods. Every file here is loaded, and uses only cfbench's public names."""
