"""Whether a run fits, from the model's config alone. For a GPU, the figures are estimates."""
