"""From a program to Python source that a person can keep."""
