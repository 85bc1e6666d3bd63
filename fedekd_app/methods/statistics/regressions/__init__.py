"""The study's regressions: the effects, the shared model, and its validation at each site in turn."""
