"""Code that runs outside the notebook: in the supervisor of each host, and in the ranks."""
