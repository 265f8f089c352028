"""What --profile finds, and what it costs."""
