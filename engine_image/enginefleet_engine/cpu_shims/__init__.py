"""CPU SHIMS: what the makers' GPU wheels lack to run on a CPU. For the local cluster and for tests.

Nothing imports this package. A driver puts `site/` on the engine's PYTHONPATH for `bundle.device: cpu`
only, and that folder's `sitecustomize` and entry point load the rest. No engine file is edited, and the
scheduler, caches, loaders and HTTP routes that run are the engines' own.
"""
