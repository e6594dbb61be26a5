import os
import signal

import pytest

from tests.models import SMOL, byte_tokenizer, tiny_model

if "PYTEST_XDIST_WORKER" in os.environ:  # Threads that spin would starve the other test process.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")

# A shell's background job ignores Ctrl-C, and so would every command that a test interrupts.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def smol():
    """SmolLM2 in fp32, shared by every test. Do not shut it down."""
    from scaffold.workers import LocalWorker

    with LocalWorker(SMOL, device="cpu", dtype="float32") as worker:
        yield worker


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The folder of a tiny random Llama with a chat template."""
    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)
