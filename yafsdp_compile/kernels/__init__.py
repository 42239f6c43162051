"""The kernels of our operators for attention and the loss. They know nothing of ranks."""
