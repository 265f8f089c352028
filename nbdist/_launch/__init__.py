"""A pool's options, the placement of its ranks, and the launcher, which starts a supervisor on each host."""
