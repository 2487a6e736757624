"""Each section lists its experiments for a plan."""
