"""Loading a model, sampling from it and updating it.

Only `choice`, `hardware` and `architecture` are free of torch; the others are imported late.
"""
