"""How messages and the user's values become bytes, and back.

Saves hold these pickles, so the functions and classes that a reducer names must keep their modules and their names.
"""
