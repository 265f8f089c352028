"""What is particular to a backend: gloo and NCCL."""
