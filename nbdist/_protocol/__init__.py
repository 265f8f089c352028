"""Plain data that crosses process boundaries. Imports nothing else of nbdist."""
