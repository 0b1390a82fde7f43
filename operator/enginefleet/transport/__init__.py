"""HTTP between the parts of a fleet, and the waiting that goes with it."""
