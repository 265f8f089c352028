"""Knows the user's models: what trains them, how they are spread over the ranks, and what memory they take.

A *training* is a model with its optimizers and schedulers. It is cut into *parts*, such as its weights or its learning
rates, each of which should be equal on some ranks, its *peers*. A *shard* is what one rank holds of one tensor.
"""
