"""The thesis's experiment: can a forest tell perturbed texts from real ones?"""
