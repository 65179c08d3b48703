"""What predictors, editors and training share: loading, hardware, batching."""
