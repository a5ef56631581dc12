"""Finding a reply's final answer, and comparing it with a reference.

What keeps this safe to train on: a reply is read as one guess without looking at the reference's
value, so no wording can earn credit for two different answers.
"""
