"""Speed, memory and robustness measurements. docs/speed.md says how to run them."""
