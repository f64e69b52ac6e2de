"""Dense linear algebra and distances, in float64."""
