"""The second stage: passes on the joint graph of forward and backward, which decide what is saved for backward."""
