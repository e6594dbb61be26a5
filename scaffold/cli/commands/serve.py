"""`scaffold serve`: methods behind an OpenAI-compatible endpoint."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Annotated

import typer

import scaffold.workers
from scaffold import ConfigError, Worker
from scaffold.cli.methods import Method, several_methods, split_commas
from scaffold.cli.model_options import recorded
from scaffold.cli.models import model_name, open_llm, open_workers
from scaffold.cli.options import ManyOptions, Width, limit_flag, methods_flag, shared_options
from scaffold.cli.terminal import note, printable
from scaffold.cli.user_code import is_file
from scaffold.workers.remote.access.origins import origins

MAX_TOKENS = 4096
_KEY = "SCAFFOLD_API_KEY"

ApiKey = Annotated[str | None, typer.Option(help="The key that clients must send.", envvar=_KEY)]


@shared_options
def serve(
    options: ManyOptions,
    method: Annotated[list[str] | None, methods_flag("sample")] = None,
    n: Width = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(help="0 takes any free one.", min=0, max=65535)] = 8000,
    api_key: ApiKey = None,
    max_choices: Annotated[int, limit_flag("The largest n a request. Default: 16.", min=1)] = 16,
    max_queue: Annotated[
        int, limit_flag("The most requests that wait. Default: 256.", min=0)
    ] = 256,
    max_body_bytes: Annotated[int, limit_flag("Default: 4 MiB.", min=1)] = 4 * 2**20,
    drain_seconds: Annotated[
        float, limit_flag("How long requests may go on after SIGTERM. Default: 25.", min=0)
    ] = 25,
) -> None:
    """Serve methods as the models of an OpenAI-compatible server."""
    # Here, so that the other commands work without the `serve` extra.
    from scaffold.server.digests import Digests
    from scaffold.server.exchange import answer
    from scaffold.server.listener import Listener, bind, is_local
    from scaffold.server.service import Limits, Service

    if api_key is not None and not (api_key.isascii() and api_key and api_key == api_key.strip()):
        raise ConfigError("The API key must be ASCII, not empty, and with no space at either end.")
    # The service adds the system message, and only to chats that have none.
    system, options = options.system, replace(options, system=None)
    chosen = several_methods(options, split_commas(method) or ["sample"], [n] if n else [])
    named = {each.name: each for each in chosen}
    tokens = options.max_tokens or options.model_defaults.get("max_tokens") or MAX_TOKENS
    limits = Limits(max_body_bytes, max_choices, tokens, options.max_parallel_requests + max_queue)

    shell, file = origins()
    key_is_from_file = _KEY in file and _KEY not in shell and api_key == file[_KEY]
    sock = bind(host, port)
    if api_key is None and not is_local(sock):
        sock.close()
        raise ConfigError(
            f"Anyone who can reach {host} could use the server. Set {_KEY} or --api-key."
        )

    with (
        sock,
        open_workers(options) as workers,
        open_llm(options, answer, workers, options.sampling | {"max_tokens": tokens}) as llm,
        _logging_failures(),
    ):
        if not is_file(model := model_name(options)):  # Clients need not see the server's paths.
            named.setdefault(model, chosen[0])
        methods = {name: each.controller for name, each in named.items()}
        makings = {name: _makings(each, workers, system) for name, each in named.items()}
        digests = Digests(makings, workers.values())
        stats = _engine_stats(workers["generation"])
        service = Service(llm, methods, limits, system=system, engine_stats=stats, digests=digests)
        listener = Listener(
            service,
            sock,
            api_key=api_key,
            drain_seconds=drain_seconds,
            key_may_be_known=key_is_from_file,  # Whoever wrote the folder may have a web page too.
        )
        whose = ", with the key from .env," if key_is_from_file else ""
        note(f"Serving {', '.join(methods)}{whose} at {listener.url}", "none")
        listener.listen()


def _makings(method: Method, workers: Mapping[str, Worker], system: str | None) -> object:
    """What decides a method's answers. The workers' `defaults` hold the sampling flags."""
    options = method.options
    settings = [method.n, options.settings, options.given("seed", "token_budget"), system]
    # As text, since the hash of a string that names a file would cover that file's content.
    flags = json.dumps([*settings, recorded(options)], sort_keys=True)
    used = {tag: worker for tag, worker in workers.items() if method.may_use(tag)}
    return method.controller if is_file(method.spec) else f"--method {method.spec}", flags, used


def _engine_stats(worker: Worker) -> Callable[[], object] | None:
    # The cheap test comes first, since naming the classes loads their engines.
    if hasattr(worker, "stats") and isinstance(
        worker, scaffold.workers.LocalWorker | scaffold.workers.VllmWorker
    ):
        return worker.stats
    return None


@contextmanager
def _logging_failures() -> Iterator[None]:
    """Each one, with its traceback: the other commands show only the first few of a kind."""
    logger, handler = logging.getLogger("scaffold.server"), logging.StreamHandler()
    handler.setFormatter(_Printable("%(asctime)s %(message)s"))
    logger.addHandler(handler)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = True


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))
