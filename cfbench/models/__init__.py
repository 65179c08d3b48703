"""Running any transformers model: loading, hardware, batching, prefix sharing and training."""
