"""The built-in function classes, one a file: each has its widths, witnesses, fit and cover."""
