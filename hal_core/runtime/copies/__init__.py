"""Every copy that the core makes by itself."""
