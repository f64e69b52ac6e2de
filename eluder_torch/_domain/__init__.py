"""Where points may lie: boxes, their samples, and the limits on a design."""
