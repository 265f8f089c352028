"""The names of torch's private packages."""

COMPILER_AND_OPERATORS = ("torch._dynamo", "torch._inductor", "torch._ops")
"""The packages whose objects stand for compiled code and native operators."""
