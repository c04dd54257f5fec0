"""The agent: the first process of a training container, and what it starts."""
