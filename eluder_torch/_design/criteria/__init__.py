"""What a design is for: one object, in one file, for each criterion."""
