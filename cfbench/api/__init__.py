"""What `import cfbench` offers: `evaluate`, `explain`, and the objects that they return."""
