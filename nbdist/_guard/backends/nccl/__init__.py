"""The guard's part for NCCL, whose operations are queued on a GPU and run after their calls have returned."""
