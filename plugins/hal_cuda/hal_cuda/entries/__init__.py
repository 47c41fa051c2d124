"""The ways in which a GPU solves each kind of problem."""
