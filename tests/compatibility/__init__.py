"""Files that earlier releases wrote must open and resume."""
