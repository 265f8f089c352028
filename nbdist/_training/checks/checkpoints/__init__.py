"""The checks of what the user's own checkpoints keep and give back."""
