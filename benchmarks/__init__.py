"""Speed, memory and robustness measurements. docs/findings.md says how to run them."""
