"""Counts what a compiled XLA program does, from its text."""

import collections
import math
import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\((.*)")
COLLECTIVES = ("all-gather", "all-reduce", "reduce-scatter", "all-to-all", "collective-permute")
_LARGE = 2**20  # Elements. Smaller copies are of counters and the like.


class Instruction(NamedTuple):
    shape: str
    opcode: str
    rest: str

    @property
    def arrays(self) -> list[list[int]]:
        found = re.findall(r"\w\[([\d,]+)\]", self.shape)
        return [list(map(int, sizes.split(","))) for sizes in found]

    def callees(self, *keys: str) -> list[str]:
        lists = re.findall(rf"\b(?:{'|'.join(keys)})=(\{{[^}}]*\}}|%[\w.-]+)", self.rest)
        return [name for names in lists for name in re.findall(r"%([\w.-]+)", names)]


class Module:
    def __init__(self, text: str) -> None:
        self.computations: dict[str, list[Instruction]] = {}
        for line in text.splitlines():
            if head := _COMPUTATION.match(line):
                body = self.computations[head[2]] = []
                self.entry = head[2] if head[1] else ""
            elif found := _INSTRUCTION.match(line):
                body.append(Instruction._make(found.groups()))
        self.entry = re.findall(r"^ENTRY %(\S+)", text, re.M)[0]

    def main_loop(self) -> str:
        """The body of the entry's largest loop."""
        bodies = [name for own in self.computations[self.entry] for name in own.callees("body")]
        return max(bodies, key=lambda name: self.counts(name)["kernels"])

    def counts(self, name: str) -> collections.Counter[str]:
        """A loop counts for each trip, if those are known, and a choice as its longest branch."""
        total: collections.Counter[str] = collections.Counter()
        for own in self.computations[name]:
            opcode = own.opcode.removesuffix("-start")
            if opcode == "while":
                trips = re.search(r'known_trip_count":\{"n":"(\d+)', own.rest)
                inner: collections.Counter[str] = sum(
                    map(self.counts, own.callees("body", "condition")), collections.Counter()
                )
                total["inner_loops"] += 1 + inner.pop("inner_loops", 0)
                total.update({key: n * int(trips[1] if trips else 1) for key, n in inner.items()})
            elif opcode == "conditional":
                names = own.callees("branch_computations", "true_computation", "false_computation")
                branches = [self.counts(branch) for branch in names]
                longest = max(branches, key=lambda counts: counts["kernels"])
                total += longest
            elif opcode in ("call", "async"):
                total += self.counts(own.callees("calls", "to_apply")[0])
            elif opcode in ("fusion", "custom-call", "sort"):
                total["kernels"] += 1
            elif opcode in COLLECTIVES:
                total[opcode.replace("-", "_")] += 1
            is_copy = opcode == "copy" or (opcode == "fusion" and "copy" in own.callees("calls")[0])
            total["large_copies"] += (
                is_copy and max(map(math.prod, own.arrays), default=0) >= _LARGE
            )
        return total

    def largest_with(self, size: int, without: set[int]) -> int:
        """Elements of the largest float array with an axis of that `size`, but for those counts."""
        floats = (
            own for body in self.computations.values() for own in body if "f" in own.shape[:2]
        )
        counts = (math.prod(sizes) for own in floats for sizes in own.arrays if size in sizes)
        return max((count for count in counts if count not in without), default=0)
