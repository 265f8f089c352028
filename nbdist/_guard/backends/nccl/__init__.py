"""Tracks NCCL's operations, which are queued on a GPU and run after their calls have returned."""
