"""Hidden states from vLLM's `extract_hidden_states`, which hands them over as files.

Its layer ids count inputs of blocks, so each is one more than ours. It does not tell which it was
started with. Our command therefore puts them in the name of the folder, which every reply gives.
"""

import contextlib
import fcntl
import json
import re
import secrets
import shlex
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
import safetensors
import scipy.special

from specjax.data.endpoint_dialects import VLLM
from specjax.data.extraction.source import SCORED, Extracted, FromEngine, layers_for
from specjax.io.documents import Json
from specjax.io.errors import UserError, require
from specjax.io.http import Server, Transient
from specjax.target.loading import Target

_FOLDER = "specjax-layers"
_PATIENCE = 5.0  # Seconds for a network file system to show a file, or for an unwanted one to end.
_LOG_PROBABILITY_GAP = 0.15  # On average. Logits in bfloat16 leave about a third of it.


def command(target: Target, taps: Sequence[int]) -> list[str]:
    ids = [layer + 1 for layer in layers_for(taps, target)]
    speculation = {
        "method": "extract_hidden_states",
        "num_speculative_tokens": 1,
        "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": ids}},
    }
    folder = "_".join([f"/dev/shm/{_FOLDER}", *map(str, ids)])
    transfer = {
        "kv_connector": "ExampleHiddenStatesConnector",
        "kv_role": "kv_producer",
        "kv_connector_extra_config": {"shared_storage_path": folder},
    }
    words = ["vllm", "serve", target.origin, "--no-enable-prefix-caching"]
    if jax.default_backend() == "cpu":
        words = ["env", f"PYTHONPATH={Path(__file__).with_name('cpu')}", *words]
        transfer["kv_connector"] = "CpuHiddenStatesConnector"
        transfer["kv_connector_module_path"] = "specjax_connector"
    if target.adapter:
        words += ["--enable-lora", "--lora-modules", f"{target.identity.name}={target.adapter}"]
    words += ["--speculative-config", json.dumps(speculation)]
    return [*words, "--kv-transfer-config", json.dumps(transfer)]


def how_to_start(target: Target, taps: Sequence[int]) -> str:
    return (
        "Start vLLM like this, on the whole model and where we see its /dev/shm, and give its URL "
        f"as --hidden_states:\n\n{shlex.join(command(target, taps))}\n"
    )


def our_layers(ids: Sequence[int], target: Target, title: str) -> tuple[int, ...]:
    depth = target.config.layers
    require(
        len(set(ids)) == len(ids) and max(ids) == depth,
        f"{title} has the layer ids {list(ids)}. They must be distinct, and the highest must be "
        f"{depth}, the depth of {target.identity.name}, which gives the final hidden state.",
    )
    return tuple(sorted(own - 1 for own in ids))


def read_file(path: Path, *names: str) -> list[np.ndarray]:
    try:
        with safetensors.safe_open(path, "np") as opened:
            return [opened.get_tensor(name) for name in names]
    except (safetensors.SafetensorError, OSError) as error:
        raise UserError(f"{path} holds no hidden states that we can read ({error}).") from None


def _is_written(lock: Path, seconds: float) -> bool:
    """Waits until vLLM lets go of a file's lock."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(FileNotFoundError), lock.open("rb") as opened:
        while True:
            try:
                fcntl.flock(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.005)
    return True


def _remove(lock: Path) -> None:
    try:
        lock.with_suffix("").unlink(missing_ok=True)
        lock.unlink(missing_ok=True)
    except OSError as error:
        raise UserError(
            f"vLLM's files in {lock.parent} cannot be deleted ({error.strerror}), and would fill "
            "it. Let this user write there."
        ) from None


class TidyServer(Server):
    """vLLM writes a file for every request, even a broken one, and never deletes it.

    It names the file after the request. So each of ours gets an id, by which we find its files.
    """

    folder: Path | None = None  # Known after the first reply.

    def __post_init__(self) -> None:
        super().__post_init__()
        self._running: set[str] = set()
        self._is_closed = False

    @contextlib.contextmanager
    def named_request(self) -> Iterator[Json]:
        name = f"specjax-{secrets.token_hex(8)}"
        self._running.add(name)
        try:
            require(not self._is_closed, f"{self.url} is no longer asked.")
            yield {"request_id": name}
        finally:
            try:
                self._remove_files(name)
            finally:
                self._running.remove(name)

    def _remove_files(self, name: str) -> None:
        for lock in self.folder.glob(f"*{name}*.safetensors.lock") if self.folder else ():
            _is_written(lock, min(self.timeout, _PATIENCE))
            _remove(lock)

    def events(self, path: str, body: Json | None = None) -> Iterator[Json]:
        if body is None or "request_id" in body:
            yield from super().events(path, body)
            return
        with self.named_request() as name:
            for event in super().events(path, body | name):
                if self._is_closed:  # vLLM takes the end of the connection for an abort.
                    break
                yield event

    def close(self) -> None:
        """Breaks off the answers that nobody waits for, and lets them remove their files."""
        self._is_closed, deadline = True, time.monotonic() + 2 * _PATIENCE
        while self._running and time.monotonic() < deadline:
            time.sleep(0.01)


class FromVllm(FromEngine):
    server: TidyServer

    def __init__(
        self,
        target: Target,
        server: TidyServer,
        model: str,
        layer_ids: Sequence[int] | None,
        taps: Sequence[int],  # For the messages.
        prefetch: int,
    ) -> None:
        super().__init__(target, f"vLLM at {server.url}", prefetch)
        self.server, self._model, self.taps = server, model, tuple(taps)
        self._probe(layer_ids)

    def remedy(self, taps: Sequence[int]) -> str:
        return how_to_start(self.target, taps)

    def close(self) -> None:
        super().close()
        self.server.close()

    def _find_layers(self, given: Sequence[int] | None) -> tuple[int, ...]:
        assert self.server.folder
        named = re.fullmatch(rf"{_FOLDER}((?:_\d+)+)", self.server.folder.name)
        ids = [int(own) for own in named[1].split("_")[1:]] if named else given
        if not ids:
            raise UserError(
                f"{self.title} does not say which layers it extracts. Give its "
                f"eagle_aux_hidden_state_layer_ids as --layer_ids. Or: {self.remedy(self.taps)}"
            )
        require(
            sorted(given or ids) == sorted(ids),
            f"--layer_ids is {list(given or ())}, but {self.title} was started with {list(ids)}.",
        )
        return our_layers(ids, self.target, self.title)

    def _probe(self, layer_ids: Sequence[int] | None) -> None:
        """Has it continue random tokens, after which no token is certain, and compares heads."""
        config = self.target.config
        prompt = np.random.default_rng(0).integers(config.vocabulary // 2, size=SCORED)
        fields: Json = {"max_tokens": SCORED, "ignore_eos": True, "logprobs": 0}
        fields |= {"kv_transfer_params": {"include_output_tokens": True}}
        extracted, choice = self.server.persist(lambda: self._complete(prompt, fields))
        self.layers = self._find_layers(layer_ids)
        self.require_sound(extracted.states, len(prompt) + len(extracted.greedy) - 1)
        self.require_greedy(extracted)
        # The best token is the same under any scale or soft cap, and its probability is not.
        count = len(extracted.greedy)
        ours = scipy.special.log_softmax(self.logits(extracted.states[-count:]), -1)
        theirs = (choice.get("logprobs") or {}).get("token_logprobs") or ()
        require(len(theirs) == count, f"{self.title} gives no logprobs, which we need to check it.")
        gap = np.abs(ours[np.arange(count), extracted.greedy] - theirs).mean()
        if not gap <= _LOG_PROBABILITY_GAP:
            raise self.mismatch(f"their log-probabilities are {gap:.2g} apart on average")

    def _wait_for(self, path: Path) -> None:
        lock, timeout = Path(f"{path}.lock"), self.server.timeout
        deadline = time.monotonic() + min(timeout, _PATIENCE)
        while not lock.exists():
            require(
                time.monotonic() < deadline,
                f"{self.title} shares no folder with us: we do not see {lock}, which is left on "
                "its side. Run both on one machine, or mount its shared_storage_path at the same "
                "path here, and leave use_synchronization_lock on. SGLang needs no shared folder.",
            )
            time.sleep(0.02)
        self.server.folder = path.parent
        if not _is_written(lock, timeout):
            raise Transient(f"did not finish {path} in --timeout={timeout:g} seconds")

    def _complete(self, tokens: np.ndarray, fields: Json) -> tuple[Extracted, Json]:
        self.require_open()
        prompt = tokens.tolist()
        body = {"model": self._model, "prompt": prompt, "temperature": 0, **VLLM.neutral, **fields}
        with self.server.named_request() as name:
            body |= {"return_token_ids": True, **name}
            reply = self.server.last_event("/v1/completions", body)
            where = (reply.get("kv_transfer_params") or {}).get("hidden_states_path")
            if not isinstance(where, str):
                raise UserError(f"{self.title} extracts no hidden states. {self.remedy(self.taps)}")
            self._wait_for(Path(where))
            states, stored = read_file(Path(where), "hidden_states", "token_ids")
            choice = (reply.get("choices") or [{}])[0]
            greedy = choice.get("token_ids") or []
            require(
                bool(greedy) and stored.tolist() == prompt + greedy[:-1],
                f"{self.title} gave the hidden states of other token ids than we sent. Ask vLLM "
                "itself, with no gateway that rewrites prompts.",
            )
            _remove(Path(f"{where}.lock"))  # It is ours, even if a router has renamed the request.
        return Extracted(states, greedy), choice

    def extract(self, tokens: np.ndarray) -> Extracted:
        extracted, _ = self.server.persist(lambda: self._complete(tokens, {"max_tokens": 1}))
        self.require_sound(extracted.states, len(tokens))
        return extracted
