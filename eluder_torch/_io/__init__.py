"""Files in and out: stored formats and their versions, tables and figures."""
