"""Schema inference: what `fedekd init` makes of files that nobody has described yet."""
