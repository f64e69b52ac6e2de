"""Agents that act on the most hopeful model that fits their data."""
