"""GP-UCB and GP Thompson sampling."""
