"""The third stage: passes on forward and backward, which place the collectives."""
