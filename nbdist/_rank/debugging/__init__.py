"""A rank's side of the graphical debugger."""
