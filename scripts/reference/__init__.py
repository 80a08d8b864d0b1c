"""Writes the pages of docs/reference that come from the code. test_reference.py keeps them current."""
