"""How messages and the user's values become bytes, and back."""
