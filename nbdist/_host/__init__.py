"""The processes that start, watch and end the ranks of one host."""
