from art_unsloth.cli import main

main()
