"""An operation with two outputs."""
