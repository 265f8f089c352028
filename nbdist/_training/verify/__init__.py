"""`%dist_verify`: runs a step on the ranks and as one process, and measures how far apart they are.

`verifier.py` has the procedure. The first rank runs the reference, and fetches the others' tensors one at a time.
"""
