"""How the commands of a batch job find each other. One of them leads: it starts the pool, and the others are hosts."""
