"""Memory from and to other libraries, with no copy and in the right order."""
