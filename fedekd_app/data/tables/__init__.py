"""From a table in any format to cells, and from cells to values."""
