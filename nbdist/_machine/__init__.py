"""Facts about the machine that this code runs on. Imports no torch, and creates no CUDA context."""
