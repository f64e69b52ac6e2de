"""Posteriors over an environment's dynamics and reward."""
