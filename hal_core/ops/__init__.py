"""Operations: from a user's arguments to a problem, from a problem to a plan, and its running."""
