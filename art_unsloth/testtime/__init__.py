"""Test-time RLVR: a model trains on tasks made from its own programs, and then tries again.

Only `results` and `verifying` are handed hidden tests. The rest gets a problem's Statement.
"""
