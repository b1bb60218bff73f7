"""Functions that are written for one device's share of the data."""
