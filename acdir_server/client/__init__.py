"""The OpenAI client that `acdir eval`, `bench` and `chat` share. It does not import torch."""

from acdir_server.client.client import AsyncClient, Client
from acdir_server.client.responses import Json, RefusalError

__all__ = ["AsyncClient", "Client", "Json", "RefusalError"]
