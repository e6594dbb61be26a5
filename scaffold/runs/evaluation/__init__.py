"""Measures methods against a file's right answers, which never reach a method.

answer_key.py reads the right answers, and shots.py adds worked examples. entrant.py fits a method
to each question, seeds.py numbers its samples, and pool.py pays for each sample once. grading.py
grades a result, scoreboard.py sums the grades with statistics.py, and report.py is the outcome.
"""
