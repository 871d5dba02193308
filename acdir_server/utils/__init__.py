"""Logging, the stats file and heap trimming."""
