"""Lets `python -m fedward` stand for the `fedward` command."""

from fedward.cli import main

if __name__ == "__main__":
    main()
