"""Measures jax_ext beside its peers. Run `python build/build.py bench`."""
