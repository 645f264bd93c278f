"""Attention over pages: argument checks, the choice of implementation, and the XLA one."""
