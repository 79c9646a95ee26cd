"""Results that are kept: their keys, their files, and the workers that compute them."""
