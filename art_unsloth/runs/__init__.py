"""What a run leaves behind: its folder and its log in Weights & Biases."""
