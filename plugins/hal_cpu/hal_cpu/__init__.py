"""The CPU backend of hal. Programs reach it through `hal_core`, never by importing it."""
