"""The benchmarks, and how one data set is shared out among simulated sites."""
