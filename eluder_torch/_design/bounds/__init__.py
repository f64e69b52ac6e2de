"""Certificates: upper bounds on the value of every design."""
