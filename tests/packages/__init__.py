"""Checks of the real packages, which are too slow for scripts/test."""
