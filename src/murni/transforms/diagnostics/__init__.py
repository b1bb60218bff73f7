"""Finding mistakes in a user's program: reused keys, needless compilations and NaNs."""
