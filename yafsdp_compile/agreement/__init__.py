"""Decides which step is played, so that all ranks play the same. It moves no weights."""
