"""A real control plane and one node that runs pods as processes, for an ordinary user on Linux."""
