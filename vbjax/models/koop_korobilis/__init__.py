"""Koop and Korobilis's variational dynamic variable selection."""
