"""`serve`: a run's model behind the API of `rollout/api`. An engine only continues token ids."""

KEY_VARIABLE = "ART_UNSLOTH_API_KEY"
