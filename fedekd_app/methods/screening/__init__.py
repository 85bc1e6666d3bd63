"""Before the first round, each site holds its data to the other sites' votes, and stays out if they differ grossly."""
