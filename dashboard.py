"""Edit presets, test rewards and follow runs in a browser: `python dashboard.py --help`."""

import sys

from art_unsloth.cli import main

if __name__ == "__main__":
    main(["dashboard", *sys.argv[1:]])
