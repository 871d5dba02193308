"""Ships `--plugins` to a replica, which has another working directory and may be on another machine."""

import atexit
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from acdir_server.config.plugins import is_file_name


class PluginFiles(NamedTuple):
    source: str  # A file's name in `folder`, or a module's name.
    folder: Path  # The folder that the front end imported the plug-in from.
    files: dict[Path, bytes]  # The plug-in's file and the modules imported from `folder`, by relative path.

    def unpack(self, scratch: Path) -> str:
        """Return this replica's `--plugins` entry. An identical original folder is preferred, as it may hold data."""
        is_here = all(
            (self.folder / name).is_file() and (self.folder / name).read_bytes() == content
            for name, content in self.files.items()
        )
        if not is_here:
            for name, content in self.files.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(content)
        folder = self.folder if is_here else scratch
        if is_file_name(self.source):
            return str(folder / self.source)
        sys.path.append(str(folder))
        return self.source


def pack_plugins(sources: Sequence[str]) -> list[PluginFiles]:
    """Collect the plug-ins' source files. Call this after the plug-ins have loaded."""
    packed = []
    for source in dict.fromkeys(sources):
        if is_file_name(source):
            path = Path(source).expanduser().resolve()
            main_file = {Path(Path(source).stem + ".py"): path.read_bytes()}
            packed.append(PluginFiles(str(*main_file), path.parent, _imported_from(path.parent) | main_file))
        else:
            packed.append(PluginFiles(source, Path.cwd(), _imported_from(Path.cwd())))
    return packed


def unpack_plugins(packed: Sequence[PluginFiles]) -> list[str]:
    scratch = tempfile.mkdtemp(prefix="acdir-plugins-")
    atexit.register(shutil.rmtree, scratch, ignore_errors=True)
    return [plugin.unpack(Path(scratch, str(index))) for index, plugin in enumerate(packed)]


def _imported_from(folder: Path) -> dict[Path, bytes]:
    found = {}
    for name, module in list(sys.modules.items()):
        file, stem = getattr(module, "__dict__", {}).get("__file__"), name.replace(".", "/")
        for relative in (Path(f"{stem}.py"), Path(stem, "__init__.py")):
            if file == str(folder / relative) and name.partition(".")[0] != "acdir_server":
                found[relative] = Path(file).read_bytes()
    return found
