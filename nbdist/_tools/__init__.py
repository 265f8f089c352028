"""The commands of `nbdist`: run, doctor, export, ps, demo, and those for kept pools."""
