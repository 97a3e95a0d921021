"""What a measurement is given: a folder to work in, data, engines, and a way to run scripts."""

import dataclasses
import subprocess
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from specjax.io.documents import Json, cpu_field, provenance, read_json
from specjax.io.errors import require

ROOT = Path(__file__).parents[2]
_PRODUCT = ("specjax", "retention", "launch", ":!*.md")


@dataclasses.dataclass(frozen=True)
class Bench:
    work: Path  # What is kept here is found again by a run that resumes.
    reference_data: str | None
    llama_server: str | None
    vllm_command: str | None

    def data(self, name: str) -> Path:
        path = Path(self.reference_data or "") / name
        require(bool(self.reference_data) and path.exists(), f"It needs $REFERENCE_DATA/{name}.")
        return path

    def fresh(self, name: str) -> Path:
        """A folder for runs that resume, but not on another machine or at another commit."""
        return self.work / f"{name}-{zlib.crc32(str(origin()).encode()):08x}"

    def llama_cpp(self, program: str = "llama-server") -> Path:
        require(
            bool(self.llama_server), "It needs $LLAMA_SERVER, with llama.cpp's tools beside it."
        )
        return Path(str(self.llama_server)).with_name(program)

    def vllm(self) -> Path:
        require(bool(self.vllm_command), "It needs $VLLM, the path of vLLM's command.")
        return Path(str(self.vllm_command))

    def run(self, *command: object) -> str:
        """Returns what it prints. Names of files are taken within `work`."""
        words = list(map(str, command))
        done = subprocess.run(words, cwd=self.work, stdout=subprocess.PIPE, text=True, check=False)
        require(not done.returncode, f"This failed: {' '.join(words)}")
        return done.stdout

    def script(self, name: str, *arguments: object) -> str:
        return self.run(sys.executable, ROOT / "benchmarks" / f"{name}.py", *arguments)

    def result(self, script: str, *arguments: object) -> Json:
        """Of a script that takes --output."""
        output = self.work / "result.json"
        output.unlink(missing_ok=True)
        self.script(script, *arguments, f"--output={output}")
        return read_json(output)


class Measurement(NamedTuple):
    minutes: int  # Roughly, on two cores.
    run: Callable[[Bench], Json]


def _git(*arguments: str) -> str:
    command = ["git", *arguments, "--", *_PRODUCT]
    return subprocess.check_output(command, cwd=ROOT, text=True).strip()


def origin() -> Json:
    """This machine, and the last commit that changed the product."""
    hardware, features = provenance()["hardware"], cpu_field("flags").split()
    vectors = "AVX-512" if "avx512f" in features else "AVX2" if "avx2" in features else "NEON"
    changes = " with changes" if _git("status", "--porcelain") else ""
    return {
        "machine": f"{hardware['cores']} cores of {hardware['cpu']} ({vectors})",
        "commit": _git("log", "-1", "--format=%h") + changes,
    }
