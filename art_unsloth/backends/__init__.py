"""Loading a model, sampling from it and updating it.

Unsloth has to be imported before torch and TRL. So `adapter`, `decoding`, the trainers and the
backends themselves, which import those, are only imported once a model loads.
"""
