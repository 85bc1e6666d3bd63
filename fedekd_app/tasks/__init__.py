"""One file a kind of task. Each imports torch only where it trains, so that settings and reports do without."""
