"""What a request did: as a tree (tree.py), as JSON data (snapshot.py) and as HTML."""
