"""Benchmarks of jax_spec. Run each from the repository root: `python -m benchmarks.race`."""
