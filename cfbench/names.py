"""The names of the controls and of the methods that others are measured against, as results spell them."""

BASELINE, TRUTH = "random", "truth"
PLACEBO, REVERSED, ORACLE = "placebo", "reversed", "oracle"
ALONE = "alone"  # the top units stay and all others go, for sufficiency
TOWARD_FOIL, TOWARD_TARGET = "toward_foil", "toward_target"  # the check of an editor's fitness
