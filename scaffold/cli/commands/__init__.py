"""One file for each sub-command. main.py lists them."""
