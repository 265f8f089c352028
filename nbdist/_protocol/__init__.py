"""Plain data that crosses process boundaries, and its wording as text. Imports nothing else of nbdist."""
