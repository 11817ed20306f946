"""Files in, a `Dataset` out. Knows no model and imports no JAX; import what you need from the submodules."""
