"""Train a model with GRPO: `python train_agent.py --help`."""

from art_unsloth.cli import main

if __name__ == "__main__":
    main()
