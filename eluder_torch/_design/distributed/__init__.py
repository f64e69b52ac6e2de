"""Pools that are read in blocks, or that several processes share."""
