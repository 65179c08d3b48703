"""Fine-tuning editors and predictors, and keeping what was trained."""
