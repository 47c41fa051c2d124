"""Open devices, their queues and pools, and the ordering rule. It knows no tensors."""
