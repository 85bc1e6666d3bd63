"""Metrics, intervals, verdicts and a site's result, from outputs and labels alone."""
