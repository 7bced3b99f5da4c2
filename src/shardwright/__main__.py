"""`python -m shardwright`, which is also how torchrun starts the command."""

from shardwright.cli.main import main

if __name__ == "__main__":
    main()
