"""Running a study inside one Flower run."""
