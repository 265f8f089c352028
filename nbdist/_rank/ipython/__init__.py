"""The IPython shell in which a rank runs cells."""
