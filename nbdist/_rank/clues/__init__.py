"""Gathers the evidence on which advice rests."""
