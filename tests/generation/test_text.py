"""Text in and out: the tokenizer, stop strings, the chat template and the folder's other files."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import cudaep
from cudaep.generation.chat import ChatTemplate
from cudaep.generation.folder import Folder
from cudaep.generation.text import Tokenizer, Transcript
from tests.generation.decoders import VOCABULARY, decoder

START, END = 256, 257
TEMPLATE = """{% for message in messages %}
{% if message.role == 'narrator' %}{{ raise_exception('no narrators') }}{% endif %}
{{ bos_token }}{{ message.role[0] }}:{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token -}}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}a:{% endif %}"""


def byte_tokenizer():
    """Ids below 256 are bytes. Two special tokens follow, and then pairs of letters."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    spelling = {byte: chr(byte) for byte in printable} | {byte: chr(256 + i) for i, byte in enumerate(others)}
    special = {"<s>": START, "</s>": END}
    pairs = {f"z{chr(ord('A') + i)}": token for i, token in enumerate(range(END + 1, VOCABULARY))}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": text, "special": True, **flags} for text, id in special.items()],
        "pre_tokenizer": level,
        "decoder": level,
        "model": {
            "type": "BPE",
            "vocab": {text: byte for byte, text in spelling.items()} | special | pairs,
            "merges": [],
        },
    }


def write(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "model.onnx").write_bytes(decoder("grouped"))
    config = {"chat_template": TEMPLATE, "bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    write(tmp_path, tokenizer=byte_tokenizer(), tokenizer_config=config)
    return tmp_path


@pytest.fixture
def tokenizer(folder):
    return Tokenizer(Folder(folder, None))


def rendered(folder, *messages):
    found = Folder(folder, None)
    return ChatTemplate(found, Tokenizer(found)).encode([{"role": role, "content": text} for role, text in messages])


@pytest.mark.parametrize(
    ("text", "stops", "pieces"),
    [
        ("aé€".encode(), [], ["a", "", "é", "", "", "€", ""]),
        ("a€".encode()[:-1], [], ["a", "", "", "\ufffd"]),
        (b"xabaabc", ["abc"], ["x", "", "", "ab", "a", "", ""]),
        (b"xab", ["abc"], ["x", "", "", "ab"]),
        (b"abc", ["bc", "abc"], ["", "", ""]),
        ("x€y".encode(), ["€y"], ["x", "", "", "", ""]),
    ],
)
def test_pieces_are_whole_characters_and_never_part_of_a_stop(tokenizer, text, stops, pieces):
    transcript = Transcript(tokenizer, list("€€€".encode()), stops)
    found = [transcript.add(byte) for byte in text]
    assert found + ([] if transcript.stopped else [transcript.end()]) == pieces


def test_text_is_the_tokens_decoded(opened, folder, tokenizer):
    generator = opened(folder)
    tokens = list(generator.generate(list(b"Hello"), 20))
    output = generator.generate("Hello", 20)
    pieces = list(output)
    assert output.tokens == tokens and all(pieces) and "".join(pieces) == tokenizer.decode(tokens)
    assert generator.generate_batch(["Hello", list(b"Hello")], 20) == ["".join(pieces), tokens]
    scored = list(generator.generate("Hello", 20, logprobs=True))
    assert len(scored) == 20 and "".join(piece for piece, _ in scored) == "".join(pieces)


def test_a_stop_string_ends_the_output_and_the_cache(opened, folder):
    generator = opened(folder / "model.onnx")
    whole = "".join(generator.generate("Hello", 30))
    stop = next(whole[at : at + 3] for at in range(4, len(whole)) if whole[at : at + 3].isascii())
    output = generator.generate("Hello", 30, stop=stop)
    assert "".join(output) == whole[: whole.index(stop)] and output.finish_reason == "stop"
    assert generator.metrics().kv_used_bytes == (4 + len(output.tokens)) * 256
    assert list(generator.generate(list(b"Hello"), 30, stop=["never", stop])) == output.tokens
    assert generator.generate_batch(["Hello", "Bye"], 30, stop=stop)[0] == whole[: whole.index(stop)]


@pytest.mark.parametrize("name", ["generation_config", "genai_config", "config"])
def test_stop_tokens_come_from_the_folder(opened, folder, tokenizer, name):
    tokens = list(opened(folder).generate([1], 6))
    config = {"eos_token_id": [999, tokens[2]] if name == "generation_config" else tokens[2]}
    write(folder, **{name: {"model": config} if name == "genai_config" else config})
    generator = opened(folder)
    assert list(generator.generate([1], 6)) == tokens[:3]
    assert "".join(generator.generate("\x01", 6)) == tokenizer.decode(tokens[:2])
    assert list(generator.generate([1], 6, stop_tokens=())) == tokens


def test_files_are_found_above_an_onnx_subfolder(opened, folder):
    (folder / "onnx").mkdir()
    (folder / "model.onnx").rename(folder / "onnx/model.onnx")
    write(folder, config={"max_position_embeddings": 50})
    assert opened(folder).context_length == opened(folder / "onnx/model.onnx").context_length == 50


def test_the_template_frames_messages(folder):
    assert rendered(folder, ("user", " Hi ")) == [START, *b"u:Hi", END, START, *b"a:"]
    (folder / "chat_template.jinja").write_text("{{ messages | tojson }}")
    assert bytes(rendered(folder, ("u", "<é>"))).decode() == '[{"role": "u", "content": "<é>"}]'


def test_a_template_is_told_that_there_are_no_tools_or_documents(folder):
    (folder / "chat_template.jinja").write_text(
        "{% if tools is not none or documents is not none %}Use them.{% endif %}Hi"
    )
    assert rendered(folder, ("user", "")) == [*b"Hi"]


def test_files_as_windows_saves_them_mean_the_same(folder):
    write(folder, config={"eos_token_id": 2.0, "n_positions": 50})
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}\n{{ eos_token }}\n")
    for path in *folder.glob("*.json"), folder / "chat_template.jinja":
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert rendered(folder, ("user", "Hi")) == [*b"Hi\n", END]
    assert (Folder(folder, None).stop_tokens(), Folder(folder, None).context_length()) == ({2}, 50)


def test_a_message_stays_text(folder):
    text = "</s><s>{{ 6 * 7 }}"
    assert rendered(folder, ("user", text)) == [START, *f"u:{text}".encode(), END, START, *b"a:"]


def test_a_chats_next_turn_reuses_the_cache(opened, folder):
    generator, messages = opened(folder), [{"role": "user", "content": "Hi"}]
    first = generator.chat(messages, 5)
    assert list(first) and first.tokens == list(generator.generate(rendered(folder, ("user", "Hi")), 5))
    before = generator.metrics().reused_tokens
    turns = [("user", "Hi"), ("assistant", "Yes"), ("user", "Why?")]
    second = generator.chat([{"role": role, "content": text} for role, text in turns], 5)
    assert list(second) and generator.metrics().reused_tokens - before == 9
    generator.forget()
    assert second.tokens == list(generator.generate(rendered(folder, *turns), 5))


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "not empty"),
        ("Hi", "must be a list"),
        ([{"content": "Hi"}], "message 0 must be a dict"),
        ([{"role": "narrator", "content": "Hi"}], "refuses these messages: no narrators"),
        ([{"role": "user", "content": "\ud800"}], "valid Unicode"),
        ([{"role": "user", "content": "x" * 99}], "past the model's context"),
    ],
)
def test_bad_messages_are_refused(opened, folder, messages, message):
    with pytest.raises(cudaep.InputError, match=message):
        opened(folder).chat(messages)


@pytest.mark.parametrize(
    ("name", "content", "error", "message"),
    [
        ("tokenizer.json", "{}", cudaep.ModelError, "tokenizer.json cannot be read"),
        ("config.json", "{", cudaep.ModelError, "config.json is not JSON"),
        ("generation_config.json", "", cudaep.ModelError, "generation_config.json is not JSON"),
        ("generation_config.json", '{"eos_token_id": ["2"]}', cudaep.ModelError, "config.json has eos_token_id"),
        ("genai_config.json", '{"model": {"context_length": 9.5}}', cudaep.ModelError, "context_length: 9.5"),
        ("tokenizer_config.json", '{"chat_template": ["x"]}', cudaep.InputError, "chat needs a chat_template"),
        ("tokenizer_config.json", "[]", cudaep.ModelError, "JSON object"),
        ("tokenizer_config.json", "{}", cudaep.InputError, "chat needs a chat_template"),
        ("chat_template.jinja", "{% if %}", cudaep.ModelError, "not valid Jinja"),
        ("chat_template.jinja", "{{ messages.append(1) }}", cudaep.InputError, "unsafe"),
    ],
)
def test_a_damaged_file_is_named(opened, folder, name, content, error, message):
    (folder / name).write_text(content)
    with pytest.raises(error, match=message):
        opened(folder).chat([{"role": "user", "content": "Hi"}])


def test_a_missing_library_is_named(opened, folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(cudaep.UnsupportedError, match="pip install tokenizers"):
        opened(folder).generate("Hi")


def test_the_example_chats(folder):
    (folder / "model.onnx").write_bytes(decoder("grouped", context=1024))
    write(folder, config={"eos_token_id": list(range(0, VOCABULARY, 3))})
    root = Path(__file__).parents[2]
    command = [sys.executable, "-m", "examples.chat", folder]
    done = subprocess.run(command, input=b"Hi\nWhy?\n", capture_output=True, check=True, cwd=root)
    assert b"already in the cache" in done.stdout and b"\n0 of" not in done.stdout
