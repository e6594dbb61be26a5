"""What each of vLLM's processes runs first, in place of the user's script.

The process leaves the terminal's group, so that Ctrl-C cancels a request and spares the engine. It
ends when its parent has gone, or a script that is killed would leave all of a GPU's memory taken.
"""

import os
import signal
import threading
import time


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__mp_main__":
    os.setsid()
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
