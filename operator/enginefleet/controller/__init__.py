"""The operator. Each pass observes one fleet, plans with pure functions, and acts."""
