"""The one OpenAI client, which `acdir eval`, `bench` and `chat` share. It needs no torch."""

from acdir_server.client.client import AsyncClient, Client
from acdir_server.client.responses import Json, RefusalError

__all__ = ["AsyncClient", "Client", "Json", "RefusalError"]
