"""Continuous batching: the step, the scheduler, the engine's thread and the library's entry point."""
