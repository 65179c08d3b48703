"""Reading data sets and users' tables, and turning their rows into examples."""
