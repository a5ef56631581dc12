"""Test-time RLVR: a model trains on tasks made from its own programs, and then tries again.

Only run.py and benchmark.py hold whole problems. The code that samples and trains (cycles.py,
tasks.py and triples.py) gets a problem's Statement, which has no hidden test and no solution.
"""
