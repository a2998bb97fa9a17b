"""The ways to run a model. All share the interface in `base`, so any two can be compared."""
