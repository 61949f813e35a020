"""Runs the command line, for `python -m resurge`."""

from resurge.cli.main import main

main(prog_name="resurge")
