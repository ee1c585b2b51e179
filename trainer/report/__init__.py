"""Compares run folders. Imports no torch."""
