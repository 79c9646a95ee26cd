"""The code behind the explorer notebooks: one module each, and the `display` that they share."""
