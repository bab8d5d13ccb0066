"""A kit: a folder that runs ragtune on a borrowed machine, with no network and nothing installed."""
