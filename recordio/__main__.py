"""Runs the command line for `python -m recordio`."""

from recordio.cli import main

main()
