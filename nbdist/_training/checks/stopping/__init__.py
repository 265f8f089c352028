"""`--check`: ends a cell at its first NaN or divergence, on the rank where that began."""
