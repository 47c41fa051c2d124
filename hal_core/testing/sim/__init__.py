"""Simulated accelerators: an ordinary plugin, absent unless HAL_SIM_DEVICES asks for it."""
