"""`python -m mpfl` is the `mpfl` command."""

from mpfl.cli.app import main

if __name__ == "__main__":
    main()
