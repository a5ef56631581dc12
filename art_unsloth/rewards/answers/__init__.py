"""Finding a reply's final answer, and comparing it with a reference.

A reply is read as a single guess, without looking at the reference's value. That makes it safe to
train on, because no wording can earn credit for two different answers.
"""
