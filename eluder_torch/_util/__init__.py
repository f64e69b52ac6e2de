"""Argument checks, seeds, time and memory limits: nothing mathematical."""
