"""What the user sees: the nodes' texts, progress and plots."""
