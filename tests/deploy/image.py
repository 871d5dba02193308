"""A Dockerfile's own commands, run without Docker: in a chroot, on a layer in memory over a Debian root."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from string import Template

from tests.api.harness import ROOT

# The mounts exist only in this shell's namespace, and end with it.
_MOUNT = """
mount -t tmpfs -o size=80% layer "$1"; cd "$1"; mkdir upper work root
mount -t overlay -o "lowerdir=$2,upperdir=upper,workdir=work" layer root
mount --bind /dev root/dev; mount -t tmpfs shm root/dev/shm
mount -t proc proc root/proc; mount -t sysfs -o ro sys root/sys
echo mounted; read -r _
"""


def instructions(arguments):
    """The (keyword, text) pairs that make up the last stage, those of the stages under it first."""
    source = re.sub(r"^\s*#.*\n", "", (ROOT / "docker" / "Dockerfile").read_text(), flags=re.M).replace("\\\n", "")
    stages, stage = {}, []
    for keyword, text in re.findall(r"^(\w+) +(.*)", source, flags=re.M):
        if keyword == "FROM":
            parent, _, name = Template(text).substitute(arguments).partition(" AS ")
            stage = stages[name] = list(stages.get(parent, []))
        else:
            stage.append((keyword, text))
    return stage


class Image:
    def __init__(self, folder, base):
        command = ["unshare", "--mount", "sh", "-ec", _MOUNT, "-", folder, base]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        assert self._holder.stdout.readline() == "mounted\n", "an overlay could not be mounted"
        self._root = f"{folder}/root"
        self.files = Path(f"/proc/{self._holder.pid}/root{self._root}")
        self.env = {"PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}
        self.config = {"USER": "0", "WORKDIR": "/"}

    def close(self):
        self._holder.communicate()

    def build(self, **given):
        arguments = {name: value for name, value in os.environ.items() if name.startswith("PIP_")}
        for keyword, text in instructions(given):
            if keyword == "ARG":
                name, _, default = text.partition("=")
                arguments[name] = given.get(name, default)
            elif keyword == "ENV":
                self.env |= dict(pair.split("=") for pair in Template(text).substitute(self.env).split())
            elif keyword == "RUN":
                subprocess.run(self.command("/bin/sh", "-c", text, env=arguments), check=True)
            elif keyword == "COPY":
                *sources, target = text.split()
                target = self.files / target.lstrip("/")
                target.mkdir(parents=True, exist_ok=True)
                for source in (ROOT / each for each in sources):
                    if source.is_dir():
                        shutil.copytree(
                            source, target, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True
                        )
                    else:
                        shutil.copy(source, target)
            else:
                assert keyword in ("USER", "WORKDIR", "VOLUME", "EXPOSE", "ENTRYPOINT", "HEALTHCHECK"), keyword
                self.config[keyword] = json.loads(text[text.index("[") :]) if "[" in text else text

    def command(self, *words, env=None):
        """A command line that runs these words as the image would: its files, user, folder and variables."""
        user = self.config["USER"]
        variables = [f"{name}={value}" for name, value in {**(env or {}), **self.env}.items()]
        inside = ["chroot", f"--userspec={user}:{user}", self._root, "/usr/bin/env", "-i", "-C", self.config["WORKDIR"]]
        return ["nsenter", "--mount", "--target", str(self._holder.pid), *inside, *variables, *words]
