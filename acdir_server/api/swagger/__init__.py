"""`/docs`: Swagger UI from an installed package, so that it works offline. The page asks for the API key."""

import html
from importlib import resources
from pathlib import Path

from fastapi import APIRouter, Request, Response

_FOLDER = Path(__file__).parent
_BUNDLE = "fastapi_swagger.resources"
_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; style-src 'self' 'unsafe-inline'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}
_PAGE = (_FOLDER / "index.html").read_text()
_FILES = {
    "/docs/main.js": (__name__, "main.js", "text/javascript"),
    "/docs/swagger-ui-bundle.js": (_BUNDLE, "swagger-ui-bundle.js", "text/javascript"),
    "/docs/swagger-ui.css": (_BUNDLE, "swagger-ui.css", "text/css"),
}
OPEN_PATHS = ("/docs", *_FILES)

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def _page(request: Request) -> Response:
    # Without --root_path the address is relative, which also works behind most proxies.
    url = html.escape(f"{request.scope.get('root_path') or '.'}/openapi.json")
    return Response(_PAGE.replace("{description_url}", url), headers=_HEADERS, media_type="text/html")


def _file(request: Request) -> Response:
    package, name, kind = _FILES[request.scope["route"].path]
    return Response((resources.files(package) / name).read_bytes(), headers=_HEADERS, media_type=kind)


for _path in _FILES:
    router.add_api_route(_path, _file)
