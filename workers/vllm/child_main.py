"""What each of vLLM's processes runs first, in place of the user's script.

It ends the process when its parent has gone. Otherwise a script that is killed would leave the
engine running, with all of a GPU's memory.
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
    threading.Thread(target=_end_with, args=(os.getppid(),), daemon=True).start()
