"""A journal as one HTML page. Start at page.py."""
