"""Searches for designs. They know a criterion only through its methods."""
