"""Where the members of a group compare an operation, before the backend sees it."""
