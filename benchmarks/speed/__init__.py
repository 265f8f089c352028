"""nbdist beside ipyparallel and torchrun."""
