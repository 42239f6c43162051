"""A rank's process groups, streams and memory, and the meetings in which ranks compare notes."""
