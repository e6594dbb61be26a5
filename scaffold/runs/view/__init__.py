"""A journal, a run or an evaluation as one HTML page. Start at page.py, and at script/main.js."""
