"""An OpenAI-compatible server for a run.

One front serves both engines. It turns chat into ids and back with training's own code, and an
engine, vLLM or the portable backend, only continues ids.
"""

KEY_VARIABLE = "ART_UNSLOTH_API_KEY"
