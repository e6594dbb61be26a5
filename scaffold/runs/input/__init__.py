"""From a file to prompts. Start at prompts.py.

sources.py finds the files, and records.py reads them with text_file.py, json_file.py and
table_file.py. layout.py makes each record a prompt, with columns.py, choices.py and template.py.
"""
