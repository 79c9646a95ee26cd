"""Section IV: the environment, the agents and their training."""
