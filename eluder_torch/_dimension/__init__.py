"""The eluder dimension: what a function class must offer, and the brackets built on that."""
