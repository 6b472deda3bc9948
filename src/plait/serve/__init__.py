"""Models behind the protocols of OpenAI, text-embeddings-inference and KServe."""

from importlib.util import find_spec

from plait.support.errors import BackendError

_NEEDED = "starlette", "uvicorn", "httptools", "msgspec", "prometheus_client", "grpc"
if _missing := [name for name in _NEEDED if not find_spec(name)]:
    raise BackendError(f'serving needs {_missing[0]}: run `pip install "plait[serve]"`')

from plait.serve.app import Application, create_app  # noqa: E402
from plait.serve.limits import Limits  # noqa: E402
from plait.serve.ray import deployment  # noqa: E402

__all__ = ["Application", "Limits", "create_app", "deployment"]
