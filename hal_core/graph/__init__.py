"""`hal.jit`: a function is traced, rewritten by the passes, laid out, lowered and replayed."""
