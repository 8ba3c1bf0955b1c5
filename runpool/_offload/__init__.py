"""Blocking functions as job functions."""
