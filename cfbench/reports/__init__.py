"""Tables and pages made from results. Nothing here imports torch."""
