"""Whether a run fits, from the model's config alone. For a card, the figures are estimates."""
