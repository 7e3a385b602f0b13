"""The embedded model: a private ollama server, set up at first use.

spec = local_server_spec(LocalSettings(), key)
endpoint = await registry.via(key, LocalServer).call(LocalServer.endpoint, timeout=None)
"""

from runtime.providers.local._cache import check_local
from runtime.providers.local._server import LocalEndpoint, LocalServer, local_server_spec
from runtime.providers.local._settings import LocalSettings

__all__ = ["LocalEndpoint", "LocalServer", "LocalSettings", "check_local", "local_server_spec"]
