"""The journal: every finished task on disk, so that a rerun pays for none of them again.

records.py is the format and file.py the file. codec.py says when two tasks are the same.
replay.py is what the scheduler sees, and resume.py is that under a journal. attempt.py follows one
request, and turns.py replays its tasks in their recorded order.
hashes.py, columns.py and prompt_ids.py keep long traces cheap. checkpoints.py notices when a
server has other weights under the same name. looser.py and moved.py find the calls of version 1
that a method now makes with other limits, or at another path.
"""
