"""How a parameter of a tensor subclass becomes a plain one, and comes back after a gather."""
