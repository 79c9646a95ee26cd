"""Methods on the same draws, and the statistics of their scores."""
