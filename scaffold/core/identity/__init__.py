"""The fingerprint of a worker that states none: a hash of everything that its code can reach.

`code` reads what a function mentions, `walk` follows that through values, `files` hashes the files
that those name, and `pins` decides when to look again.
"""
