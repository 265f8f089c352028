"""Evaluates the user's expressions so that the run goes on as if they had never been evaluated."""
