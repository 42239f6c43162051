"""Moves weights, gradients, tokens and activations between ranks, and to and from the host."""
