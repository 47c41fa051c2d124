"""The public operations: signatures and their manual. Their definitions are in the contract."""
