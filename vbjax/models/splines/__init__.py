"""Additive models of a mean and a dispersion."""
