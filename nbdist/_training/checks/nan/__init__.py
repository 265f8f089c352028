"""The checks for NaN and inf. A flaw is one of NaN, inf and -inf."""
