"""The user's training state on a rank: finding it, checking it, and putting it right."""
