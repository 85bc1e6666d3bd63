"""All Flower code: the strategy, the sites' handlers, the wire format and both apps."""
