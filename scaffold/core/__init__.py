"""Tasks, contracts and the scheduler. Users import these from `scaffold`.

Read in this order, which follows a request:

1. The contracts: tasks.py, results.py, controller.py and worker.py.
2. The caller's thread: llm.py takes a prompt, and gives back a handle (handle.py, batch.py).
3. The loop's thread (loop.py): scheduler.py admits the request, and run.py drives its tree.
4. The tree (frame.py): process.py steps generators, and call.py takes one task to its worker,
   by way of budget.py, streaming.py and journal/.

The rest can wait. trace*.py, snapshot.py and plain.py show what a request did. text.py, tools.py,
progress.py, threads.py and child.py serve the workers.
"""
