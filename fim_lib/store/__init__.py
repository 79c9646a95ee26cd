"""Profiles, stored results, and the workers that compute them."""
