"""Offline evaluation: tasks, sources of replies, resumable folders of predictions, and matrices of runs."""
