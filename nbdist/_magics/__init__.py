"""Parse a line, call the session, display."""
