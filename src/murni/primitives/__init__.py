"""The primitive operations, one family a file, and the strict functions that bind them.

These functions never promote: operands share a dtype, and a Python number takes that of the others.
"""
