"""A rank's side of the debuggers: pdb in `prompts.py`, and the graphical one in the other files."""
