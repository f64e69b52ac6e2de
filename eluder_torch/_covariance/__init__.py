"""A kernel as the rest of the package sees it, and the one place that recognises one."""
