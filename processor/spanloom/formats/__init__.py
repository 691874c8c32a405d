"""Formats: each turns entries of the release log into records."""
