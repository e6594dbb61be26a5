"""Workers as Ray actors. worker.py is this side, and host.py is the actor's."""
