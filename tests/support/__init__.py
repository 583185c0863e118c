"""Helpers that several test modules share, with one subject for each module."""
