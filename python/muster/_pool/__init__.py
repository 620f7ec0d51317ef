"""Pools: a driver sends tasks to warm workers. The worker program is muster.worker."""
