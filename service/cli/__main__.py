"""`python -P -m service.cli` is `ragtune`."""

from service.cli import main

main(prog_name="ragtune")
