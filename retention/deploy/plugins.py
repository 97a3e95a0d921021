"""Packs a plug-in for vLLM or SGLang, and says how to start the engine with it.

The plug-in is `retention.eviction` and one table, as a zip file for the engine's PYTHONPATH. So
nothing is installed there, and the code always suits the table.
"""

import dataclasses
import importlib.resources
import json
import shlex
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from retention.eviction.plugin import POLICY_FILE
from retention.profile import Profile
from specjax.io.documents import as_json
from specjax.io.files import replacing

PACKAGE = "retention_plugin"
_LOG_FOLDER = "lookups"
# SGLang finds plug-ins among the entry points of whatever is on the path.
_METADATA = {
    "METADATA": f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: 1\n",
    "entry_points.txt": f"[sglang.srt.plugins]\nretention = {PACKAGE}.sglang:register\n",
}


@dataclasses.dataclass(frozen=True)
class _Launcher:
    program: str
    arguments: Callable[[int | None], list[str]]  # From the profile's block size.
    environment: dict[str, str]


LAUNCHERS = {
    "vllm": _Launcher(
        "vllm serve MODEL",
        lambda size: [
            "--enable-prefix-caching",
            *([f"--block-size={size}"] if size else []),
            f"--scheduler-cls={PACKAGE}.vllm.scheduler",
        ],
        {},
    ),
    "sglang": _Launcher(
        "python -m sglang.launch_server --model-path=MODEL",
        lambda size: [
            *([f"--page-size={size}"] if size and size > 16 else []),
            "--radix-cache-backend=retention",
        ],
        {"SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python"},
    ),
}


@dataclasses.dataclass(frozen=True)
class PluginArchive:
    path: Path
    profile: Profile | None  # With none, the plug-in only logs.

    def settings(self, engine: str, in_shadow: bool = False) -> dict[str, Any]:
        """What to add to the engine's environment and arguments, and the two as one command."""
        launcher = LAUNCHERS[engine]
        environment = {"PYTHONPATH": str(self.path), "RETENTION_LOG": _LOG_FOLDER}
        environment |= launcher.environment | ({"RETENTION_SHADOW": "1"} if in_shadow else {})
        arguments = launcher.arguments(self.profile.block_size if self.profile else None)
        variables = (f"{name}={shlex.quote(value)}" for name, value in environment.items())
        command = " ".join([*variables, launcher.program, *arguments])
        return {"environment": environment, "arguments": arguments, "command": command}

    def save(self) -> None:
        with replacing(self.path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for module in importlib.resources.files("retention.eviction").iterdir():
                if module.name.endswith(".py"):
                    archive.writestr(f"{PACKAGE}/{module.name}", module.read_bytes())
            for name, text in _METADATA.items():
                archive.writestr(f"{PACKAGE}-1.dist-info/{name}", text)
            if self.profile:
                table, made_for = as_json(self.profile.eviction), self.profile.made_for._asdict()
                policy = json.dumps({"made_for": made_for, "table": table})
                archive.writestr(f"{PACKAGE}/{POLICY_FILE}", policy)
