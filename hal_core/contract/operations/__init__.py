"""The core's own operations, one file for each type of problem.

These promises hold for all of them. No operand is empty, no two elements of an output share memory,
no stride is negative, and an output overlaps no input, except where ElementwiseProblem says so. All
operands have one type of float16, bfloat16, float32 and float64, except that a bias may be float32
beside a half-precision type, and that `copy` converts. Sums are kept in float32 or wider, and NaN
propagates, also through `relu` and `max`.
"""
