"""How a check ends a cell under the policy "stop": on the rank at fault, and at the line where the fault began."""
