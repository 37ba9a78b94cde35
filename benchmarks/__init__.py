"""Measurements that take too long to be tests. Run each as `python -m benchmarks.NAME`."""
