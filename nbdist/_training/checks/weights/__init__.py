"""Samples the weights that a cell trains, once for all the checks that need them."""
