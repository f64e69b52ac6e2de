"""Where to measure next: the domain, trials, the first design and acquisitions."""
