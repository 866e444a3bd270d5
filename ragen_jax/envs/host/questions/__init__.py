"""A user's rows, reward functions and tools, as TRL takes them."""
