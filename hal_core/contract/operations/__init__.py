"""The core's own operations, one file for each type of problem.

These promises hold for all of them, unless a problem says otherwise. No operand is empty, no two
elements of an output share memory, no stride is negative, and an output overlaps no input. All
operands have one type of float16, bfloat16, float32 and float64, except that a bias may be float32
beside a half-precision type. Sums are kept in float32 or wider, and NaN propagates, also through
`relu` and `max`.

The primitives (map, reduce, scan, gather and scatter) take every type, and strides of any sign.
"""
