"""The same application on Ray Serve. Routing, scaling and restarts are Ray's."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from plait.ray import keep_to_assigned_cores
from plait.serve.access import Access, read_key
from plait.serve.app import Application, checked_options
from plait.serve.catalogue import Catalogue
from plait.serve.limits import Limits
from plait.serve.sources import Given, sources_of
from plait.support.errors import BackendError, InputError, UnsupportedError
from plait.support.options import whole

# Ray would give a replica five requests at a time, and leave it little to merge.
_MOST_ONGOING = 256
# Past so many more at a proxy, Ray refuses requests itself.
_MOST_QUEUED = 1024
# Beyond so many for each replica, Ray adds one.
_USUAL_ONGOING = 16


def deployment(
    models: Mapping[str, Given] | Sequence[str | os.PathLike[str]],
    *,
    cores: int = 1,
    replicas: int | tuple[int, int] = 1,
    api_key_file: str | os.PathLike[str] | None = None,
    allowed_hosts: Iterable[str] = (),
    allowed_origins: Iterable[str] = (),
    limits: Limits | None = None,
    **options: Any,
) -> Any:
    """An application for `ray.serve.run`. The other arguments are those of `create_app`.

    Args:
        cores: The CPUs that each replica asks Ray for, which become its models' `threads`.
        replicas: How many, or the fewest and the most that Ray may scale between.
    """
    try:
        from ray import serve
    except ImportError as error:
        message = f'Ray Serve is missing ({error}): run `pip install "ray[serve]"`'
        raise BackendError(message) from None

    if "threads" in options:
        raise InputError("on Ray, a model's threads are its replica's CPUs: pass cores instead")
    access, limits = (
        Access(read_key(api_key_file), allowed_hosts, allowed_origins),
        limits or Limits(),
    )
    sources = [
        replace(source, given=_located(source.given))
        for source in sources_of(models, checked_options(options))
    ]
    Catalogue(sources, limits)  # It checks the names.
    if isinstance(replicas, tuple):
        fewest, most = (whole("replicas", each, 0) for each in replicas)
        bounds = {"min_replicas": fewest, "max_replicas": most}
        count: Any = {"autoscaling_config": bounds | {"target_ongoing_requests": _USUAL_ONGOING}}
    else:
        count = {"num_replicas": whole("replicas", replicas)}
    configured = serve.deployment(
        name="plait",
        ray_actor_options={"num_cpus": whole("cores", cores)},
        max_ongoing_requests=_MOST_ONGOING,
        max_queued_requests=_MOST_QUEUED,
        graceful_shutdown_timeout_s=limits.backlog_seconds,
        logging_config={"enable_access_log": False},
        **count,
    )
    # Pickled, since a loaded model would load again before its replica knows its cores.
    return configured(serve.ingress()(_Replica)).bind(pickle.dumps(sources), access, limits)


def _located(given: Given) -> Given:
    """A replica has another working directory."""
    is_local = isinstance(given, str | os.PathLike) and os.path.exists(given)
    return os.path.abspath(given) if is_local else given  # type: ignore[arg-type]


class _Replica:
    def __init__(self, pickled: bytes, access: Access, limits: Limits) -> None:
        keep_to_assigned_cores()
        sources = [replace(x, options=x.options.afresh()) for x in pickle.loads(pickled)]
        catalogue = Catalogue(sources, limits)
        catalogue.load()
        for name, served in catalogue.models.items():
            if served.tensors and served.tensors.model.stateful:
                raise UnsupportedError(
                    f"{name!r} keeps state between calls, which Ray would share out among replicas"
                )
        self._application = Application(catalogue, access)

    def __serve_build_asgi_app__(self) -> Application:
        return self._application
