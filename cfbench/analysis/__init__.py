"""What follows from several results together: rankings, significance, agreement and validity."""
