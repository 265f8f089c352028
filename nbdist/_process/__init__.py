"""What any Python process has: stacks, variables, threads and a log. Nothing here imports torch."""
