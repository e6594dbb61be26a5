"""Work on files of prompts. Start at batch.py, which sends rows through a `ScaffoldingLlm`.

input/ reads the rows, output/ writes the results, evaluation/ grades them, and view/ shows them.
"""
