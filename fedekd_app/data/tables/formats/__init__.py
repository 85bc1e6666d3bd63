"""From a file of each format, or a data frame, to its header and its cells."""
