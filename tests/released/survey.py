"""Lists what users can rely on, through public names alone, so that it runs on any release.

cd A_CHECKOUT && python PATH/TO/survey.py > version_N.json
"""

import contextlib
import dataclasses
import inspect
import io
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path.cwd()))

import retention
import specjax
import specjax.custom
from launch import retention_verbs, specjax_verbs

COMMANDS = {"specjax": specjax_verbs, "retention": retention_verbs}
STORED = Path(__file__).resolve().parents[1] / "formats" / "version_1"
PROMPTS = [[3, 1, 4, 1, 5, 9, 2, 6], [2, 7, 1, 8, 2, 8], [1, 1, 2, 3, 5, 8, 1, 1, 2]]


def printed(line):
    command, *arguments = line.split()
    with contextlib.redirect_stdout(io.StringIO()) as text:
        assert COMMANDS[command].main(arguments) == 0, line
    return text.getvalue()


def flags():
    """Each verb's flags with their choices and defaults, and the presets."""
    folder = Path(specjax_verbs.__file__).parents[1] / "presets"
    found = {"presets": sorted(preset.stem for preset in folder.glob("*.flags"))}
    for command, package in COMMANDS.items():
        for verb in package.VERBS:
            pattern = r"^  (--\S+?)(?:=(\S+))?(?:  \((default: .*|required)\))?$"
            own = []
            for name, choices, default in re.findall(
                pattern, printed(f"{command} {verb} --help"), re.M
            ):
                own += [name, *(f"{name}={choice}" for choice in choices.split("|") if choice)]
                own += [f"{name} {default}"] if default.startswith("default") else []
            found[f"{command} {verb}"] = sorted(own)
    return found


def _parameters(function):
    for place, own in enumerate(inspect.signature(function).parameters.values()):
        if own.kind in (own.POSITIONAL_OR_KEYWORD, own.KEYWORD_ONLY):
            yield f"({own.name}=)"
        if own.kind == own.POSITIONAL_OR_KEYWORD:
            yield f"({own.name} at {place})"


def _members(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith(("specjax", "retention"))]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    yield from (f".{name}" for name in names | {field.name for field in fields})
    for name in ("__init__", "__call__", *names):
        if inspect.isfunction(method := getattr(kind, name, None)) or inspect.ismethod(method):
            yield from (f".{name}{parameter}" for parameter in _parameters(method))


def names():
    """The public names, with their parameters and members."""
    found = {}
    for module in (specjax, specjax.custom, retention):
        for name in module.__all__:
            own = getattr(module, name)
            parts = _members(own) if inspect.isclass(own) else own
            parts = _parameters(own) if inspect.isfunction(own) else parts
            found[f"{module.__name__}.{name}"] = sorted(parts)
    return found


def _keys(document, path=""):
    if isinstance(document, list):
        for item in document:
            yield from _keys(item, f"{path}[]")
    elif isinstance(document, dict):
        for key, value in document.items():
            yield f"{path}.{key}"
            yield from _keys(value, f"{path}.{key}")


@contextlib.contextmanager
def _workplace():
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in ("target", "study", "dspark"):
            shutil.copytree(STORED / name, name)
        rows = (json.dumps({"input_ids": prompt, "task": "ids"}) for prompt in PROMPTS)
        Path("prompts.jsonl").write_text("\n".join(rows))
        yield


def _documents(*lines):
    return {line: json.loads(printed(f"{line} --json")) for line in lines}


def _surveyed(documents):
    return {line: sorted(set(_keys(document))) for line, document in documents.items()}


def retention_runs():
    """The keys of each verb's JSON, and the optima."""
    with _workplace():
        documents = _documents(
            "retention optimize --output=profile.json",
            "retention optimize --grouping=group_depth --policy=unrestricted --timeouts=grid "
            "--price=0.002",
            "retention optimize --grouping=depth --policy=ordered --timeouts=exact --solver=mincut",
            "retention inspect",
            "retention replay --profile=profile.json",
            "retention frontier --grouping=depth",
        )
    optima = {line: own["timeouts"] for line, own in documents.items() if "optimize" in line}
    return {"keys": _surveyed(documents), "optima": optima}


def specjax_runs():
    """The keys of each verb's JSON, and the losses of two recipes."""
    model, prompts = "--target=target", "--prompts=prompts.jsonl --max_new_tokens=12"
    train = f"specjax train {model} --data=corpus --steps=4 --budget=4 --batch_size=2"
    with _workplace():
        documents = _documents(
            f"specjax data {model} {prompts} --output=corpus",
            f"{train} --recipe=dspark --output=block",
            f"{train} --recipe=kestrel --output=eagle",
            f"specjax eval {model} {prompts} --drafters=ngram",
            f"specjax check {model} {prompts} --drafter=dspark --samples=50",
            f"specjax export {model} --drafter=block --format=vllm --output=served",
            f"specjax study {model} {prompts} --drafters=ngram --output=new --dry_run",
            "specjax plan --study=study",
            "specjax report --study=study",
        )
        if hasattr(specjax.custom.Recipe, "quiet_start"):  # The released training now takes flags.
            shutil.rmtree("eagle")
            printed(f"{train} --recipe=kestrel --output=eagle --noquiet_start --unrolled_share=1")
        losses = {
            run: [row["loss"] for row in map(json.loads, lines) if "loss" in row]
            for run in ("block", "eagle")
            for lines in [Path(run, "metrics.jsonl").read_text().splitlines()]
        }
        documents["results.json"] = json.loads(Path("study/results.json").read_text())
    return {"keys": _surveyed(documents), "losses": losses}


def samples():
    """Greedy tokens and seeded samples, with the lengths of their rounds."""
    target = specjax.load_target(STORED / "target", "float32")
    cases = [
        ("none", {}),
        ("none", {"temperature": 0.8, "top_k": 5}),
        ("dspark+ngram", {"temperature": 1.3, "top_p": 0.9, "draft_temperature": 1.0}),
        ("dspark+ngram", {"temperature": 1, "draft_temperature": 0.7, "block_verification": True}),
        ("eagle3+tree", {}),
        ("eagle3+tree", {"temperature": 0.7, "top_k": 8, "top_p": 0.95}),
    ]
    found = {}
    for name, settings in cases:
        drafter = specjax.load_drafter(name if name == "none" else STORED / name, target)
        answers = specjax.generate_many(
            target, drafter, PROMPTS * 4, max_new_tokens=24, min_confidence=0.02, seed=7, **settings
        )
        found[f"{name} {settings}"] = [f"{a.token_ids} {a.round_lengths}" for a in answers]
    return found


if __name__ == "__main__":
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
    parts = (flags, names, retention_runs, specjax_runs, samples)
    print(json.dumps({part.__name__: part() for part in parts}, indent=0))
