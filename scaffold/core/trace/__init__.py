"""What a request did: as a tree (tree.py), as JSON data (snapshot.py) and as a web page.

The scripts in page/ draw one request, for a notebook and for `scaffold view` alike. shown.py makes
their data, and html.py puts the two in one document.
"""
