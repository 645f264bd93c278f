"""Paged attention: the schedule, the two kernels, and the combine kernel."""
