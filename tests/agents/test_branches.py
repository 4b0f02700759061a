"""Long episodes have the ids that a plain implementation gives, and grow linearly."""

import asyncio
import json
import pickle
import random
import tracemalloc
from dataclasses import replace

import openai
import pytest
import torch
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer
from transformers import PreTrainedTokenizerFast

from agentic_rl import BaseEngineWrapper, Step, StepTrajectory
from agentic_rl.agents.branches import Branches, PieceCache
from agentic_rl.agents.config import AgentConfig
from agentic_rl.agents.dialogue import Recording
from agentic_rl.agents.text import TextCodec
from agentic_rl.compat.agentsdk.completions import PromptEncoder
from agentic_rl.compat.agentsdk.runner import PluginRunner
from agentic_rl.core.sampling import Sample
from agentic_rl.loop.episode_json import from_json
from agentic_rl.methods.distillation import Hinter
from agentic_rl.testing import ScriptedModel
from tests.support.episodes import as_line, episode, turn
from tests.support.reference import prompt_of
from tests.support.scripted import END, group_request, rollout_config
from tests.support.tiny import CHATML, make_tokenizer

# Beside ordinary markers: every way in which an added token can depend on the text around it.
ADDED = [
    *(AddedToken(text, special=True) for text in ("<s>", "</s>", "[INST]", "<in>", "<p>")),
    AddedToken("<think>", normalized=False),
    AddedToken("<left>", lstrip=True, special=True),
    AddedToken("<right>", rstrip=True, special=True),
    AddedToken("<word>", single_word=True, special=True),
    AddedToken("<norm>", normalized=True),
    AddedToken("a<in>", normalized=False),
    AddedToken("<p>b", lstrip=True, normalized=False),
    AddedToken("\n\n", normalized=False),
    AddedToken("ab", single_word=True, normalized=False),
]
BITS = [t.content for t in ADDED] + ["a", "b", "hello", " ", "  ", "\n", "<", ">", "é", "\u0338"]
FORGETFUL = CHATML.replace("m.content", "m.content.split('</think>')[-1]")


def tokenizer_of(kind, template="<s> $A", **options):
    core = Tokenizer(models.BPE(unk_token="?"))
    if kind == "byte-level":
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    elif kind == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind, split=False)
    rng = random.Random(0)
    corpus = ["".join(rng.choices(BITS, k=12)) for _ in range(100)]
    core.train_from_iterator(corpus, BpeTrainer(special_tokens=["?"], show_progress=False))
    core.add_tokens(ADDED)
    ends = [(end, core.token_to_id(end)) for end in ("<s>", "</s>")]
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=ends)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", **options
    )


@pytest.mark.parametrize("kind", ["byte-level", "first", "always", "legacy"])
def test_pieces_give_the_ids_of_the_whole_text(kind):
    tokenizer, rng = tokenizer_of(kind), random.Random(1)
    codec = TextCodec(tokenizer, frozenset())
    pieces = PieceCache(tokenizer, codec.encode)
    for _ in range(300):
        bits = rng.choices(BITS, k=rng.randint(1, 14))
        text = "".join(codec.escape(bit) if rng.random() < 0.1 else bit for bit in bits)
        continues = rng.random() < 0.5
        expected = codec.encode(text, continues=continues)
        assert pieces.encode(text, continues=continues, room=50) == expected, text


@pytest.mark.parametrize(
    ("kind", "template", "options"),
    [
        ("first", "<s> $A", {}),
        ("legacy", "<s> $A </s>", {}),
        ("byte-level", "$A", {}),
        ("first", "$A", {"split_special_tokens": True}),
    ],
)
def test_a_plugins_prompt_has_the_tokenizers_ids(kind, template, options):
    tokenizer, rng = tokenizer_of(kind, template, **options), random.Random(2)
    encoder = PromptEncoder(TextCodec(tokenizer, frozenset()))
    for text in ("".join(rng.choices(BITS, k=rng.randint(1, 14))) for _ in range(200)):
        expected = tokenizer.encode(text, add_special_tokens=not text.startswith("<s>"))
        assert encoder.encode(text) == expected, text


def test_a_piece_that_grows_at_every_call_is_not_kept_each_time():
    pieces = PieceCache(tokenizer_of("first"), lambda text, continues: [0] * len(text))
    for length in range(100):
        pieces.encode("<s>" + "a" * length, continues=False, room=200)
    assert sum(map(len, pieces._pieces.values())) < 410


def words(rng, count):
    return "".join(rng.choices("the answer is what questions ask", k=count))


def shortened(role, kept):
    def view(history):
        old = history[: len(history) - kept]
        cut = [m | {"content": m["content"][:9]} if m["role"] == role else m for m in old]
        return cut + history[len(old) :]

    return view


KINDS = {
    "appended": (CHATML, list),
    "reasoning dropped": (FORGETFUL, list),
    "replies shortened": (CHATML, shortened("assistant", 0)),
    "outputs shortened": (CHATML, shortened("user", 3)),
    "step counter": (CHATML, lambda h: [{"role": "system", "content": f"Step {len(h)}"}, *h]),
    "sliding window": (CHATML, lambda history: history[-(len(history) // 4 * 2 + 1) :]),
    "one message": (
        CHATML,
        lambda history: [{"role": "user", "content": "\n".join(m["content"] for m in history)}],
    ),
}


class Model(ScriptedModel):
    """It keeps no prompt, and counts the characters that are tokenized."""

    def __init__(self, template):
        super().__init__("unused", tokenizer := make_tokenizer(template))
        self.rng, self.tokenized, self.held = random.Random(0), 0, 0
        self._encode = tokenizer.encode

    def count_characters(self):
        def counting(text, **options):
            self.tokenized += len(text)
            return self._encode(text, **options)

        self._codec.tokenizer.encode = counting

    async def sample(self, request):
        ids = [*self._encode(f"<think>{words(self.rng, 20)}</think>{words(self.rng, 20)}"), END]
        self.held = tracemalloc.get_traced_memory()[0]
        return Sample(ids, [-0.5] * len(ids), "stop", version=0)

    def observation(self):
        self.count_characters()
        return {"role": "user", "content": words(self.rng, 120)}


def by_chat(model, view, turns):
    async def agent(task, chat):
        history = []
        for _ in range(turns):
            history.append(model.observation())
            history.append((await chat.complete(view(history))).message)
        return 1

    return agent


def by_gateway(model, view, turns):
    async def agent(task, chat):
        history = []
        async with openai.AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
            for _ in range(turns):
                history.append(model.observation())
                body = {"model": "m", "messages": view(history)}
                answer = await client.post("/chat/completions", body=body, cast_to=object)
                history.append(answer["choices"][0]["message"])
        return 1

    return agent


def by_plugin(model, view, turns):
    class Plugin(BaseEngineWrapper):
        def generate_agent_trajectories_async(self, tasks):
            history, steps = [], []
            for _ in range(turns):
                history.append(model.observation())
                prompt = self.tokenizer.apply_chat_template(
                    view(history), add_generation_prompt=True, tokenize=False
                )
                text = self.completions[0]({"prompt": prompt})["choices"][0]["text"]
                history.append({"role": "assistant", "content": text})
            for end in range(1, len(history), 2):
                steps.append(Step([*view(history[:end]), history[end]]))
            return [StepTrajectory(*[torch.tensor([1])] * 3, steps=steps)]

    return Plugin


def play(model, agent):
    if not isinstance(agent, type):
        return asyncio.run(model.run(agent, {}))
    keys = AgentConfig(path="", stepwise=True)
    runner = PluginRunner(agent, model._policy(), keys, rollout_config(group_size=1))
    return asyncio.run(runner.run([group_request(size=1)]))[0].episodes[0]


def costs(way, kind, turns):
    template, view = KINDS[kind]
    model = Model(template)
    tracemalloc.start()
    try:
        done = play(model, way(model, view, turns))
    finally:
        tracemalloc.stop()
    assert len(done.turns) == turns, done.failure
    assert all(each.logprobs for each in done.turns)
    sizes = {"held": model.held, "sent": len(pickle.dumps(done)), "saved": len(as_line(done))}
    # One message has no boundary at which its text could be cut.
    return sizes if kind == "one message" else sizes | {"tokenized": model.tokenized}


@pytest.mark.parametrize(
    ("way", "kind"),
    [
        (by_chat, "reasoning dropped"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *((by_chat, kind) for kind in KINDS if kind != "reasoning dropped"),
                (by_gateway, "step counter"),
                (by_plugin, "step counter"),
            ]
        ),
    ],
)
def test_five_times_the_turns_cost_about_five_times_as_much(way, kind):
    costs(way, kind, 2)  # fills the libraries' caches
    short, long = costs(way, kind, 12), costs(way, kind, 60)
    assert {name: long[name] / cost for name, cost in short.items() if long[name] > 7 * cost} == {}


def test_a_hinted_episode_has_the_hint_in_every_branch_and_stays_linear():
    model = Model(FORGETFUL)
    plain = play(model, by_chat(model, list, 20))
    hinted = Hinter(model._codec, "HINT")(plain)
    for ours, theirs in zip(hinted.turns, plain.turns, strict=True):
        text, expected = (model._codec.decode(list(t.context_ids)) for t in (ours, theirs))
        assert text == expected.replace("<|im_end|>", "\n\nHINT<|im_end|>", 1)
    assert len(as_line(hinted)) < 1.2 * len(as_line(plain))


@pytest.mark.parametrize("seed", range(6))
def test_prompts_are_those_of_keeping_every_branchs_text_and_ids(seed):
    rng, recording = random.Random(seed), Recording()
    codec = TextCodec(make_tokenizer(), frozenset({END}))
    branches, known, prompts = Branches(codec, None, recording), [("", [], None)], {}

    def odd_ids(text):
        return [id for char in text for id in codec.encode(char, continues=True)]

    given = words(rng, 150)
    known.append((given, odd_ids(given), None))
    branches.take_over(*known[-1][:2])
    for _ in range(40):
        text = rng.choice(known[-4:])[0]
        if rng.random() < 0.5:
            at = rng.randint(0, len(text))
            text = text[:at] + words(rng, 3) + text[at + rng.randint(0, 40) :]
        text += f"<|im_start|>{words(rng, rng.choice([0, 80]))}<|im_end|>\n"
        within = [k for k in known if text.startswith(k[0]) and k[2] not in recording.dropped]
        start, ids, parent = max(within, key=lambda k: len(k[0]))
        expected = ids + codec.encode(text[len(start) :], continues=bool(ids))

        prompt = branches.prompt(text, ())
        assert (prompt.ids, prompt.parent) == (expected, parent)
        reply = rng.choice(["the answer", "what"])
        sampled = [*odd_ids(reply), END]
        made = replace(turn(prompt.new_ids, sampled, prompt.parent), message={"n": len(prompts)})
        index = branches.add(prompt, made, f"{reply}<|im_end|>", [])
        known.append((f"{text}{reply}<|im_end|>", expected + sampled, index))
        assert branches.prefix() == known[-1][:2]
        prompts[index] = expected
        if rng.random() < 0.2:
            recording.dropped.add(index)

    saved = json.loads(as_line(episode(*recording.turns)))
    assert saved["format_version"] == 2
    for turns in (recording.turns, from_json(saved).turns):
        kept = {t.message["n"]: prompt_of(turns, index) for index, t in enumerate(turns)}
        assert kept == {n: ids for n, ids in prompts.items() if n not in recording.dropped}
