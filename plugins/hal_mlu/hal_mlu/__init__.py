"""Cambricon MLUs for hal, through Neuware's CNRT, CNDrv, CNDev and CNNL."""
