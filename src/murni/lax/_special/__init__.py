"""The special functions of `lax`, one family a file. Their operands share one real floating dtype."""
