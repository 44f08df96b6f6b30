"""The command's arguments, errors and exit codes. Each command is a module, which is imported when it is chosen."""

import argparse
import importlib
import logging
import math
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from difflib import get_close_matches
from typing import NoReturn

import cudaep
from cudaep.cli.output import FAILED, MISUSED, note, printable

_INTERRUPTED, _BROKEN_PIPE = 130, 141  # as shells report those signals


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: object) -> None:
        super().__init__(allow_abbrev=False, **settings)  # type: ignore[arg-type]

    def error(self, message: str) -> NoReturn:
        self.exit(MISUSED, printable(f"{self.prog}: {message}. See {self.prog} --help.") + "\n")

    def parse_known_args(self, args=None, namespace=None):  # type: ignore[no-untyped-def]
        """A command refuses what it does not know by itself, since only it has the options to suggest."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            word = next((word for word in unknown if word.startswith("-")), unknown[0]).partition("=")[0]
            close = get_close_matches(word, self._option_string_actions, 1, 0.7)
            if not word.startswith("-"):
                close = [option for option in ("--prompt", "--input") if option in self._option_string_actions]
            kind = "option" if word.startswith("-") else "use for the argument"
            self.error(f"there is no {kind} {word!r}" + (f", but there is {close[0]}" if close else ""))
        return parsed, unknown


def _number(kind: type[int] | type[float], least: int) -> Callable[[str], float]:
    def parse(text: str) -> float:
        try:
            if least <= (value := kind(text)) < math.inf:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number from {least} on")

    return parse


def _add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a file, a folder, or on the Hugging Face hub OWNER/NAME or OWNER/NAME/FILE.onnx")
    parser.add_argument("--revision", help="a branch, tag or commit on the hub")
    parser.add_argument("--memory-limit", metavar="SIZE", help="a ceiling on device memory: 8GiB, 8 gb, 1.5G, 50%%")
    parser.add_argument("--host-memory-limit", metavar="SIZE", help="a ceiling on pinned weights")
    parser.add_argument("--allow-tf32", action="store_true", help="let float32 products round to TF32")


def _add_fallback(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--host-fallback", action="store_true", help="run nodes that have no kernel on the CPU")


def _add_session(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cuda:N or emulator. The default is $CUDAEP_DEVICE, else cuda:0")
    parser.add_argument("--capture", choices=("off", "preferred", "required"), help="CUDA graphs")
    parser.add_argument("--weight-compression", choices=("off", "auto", "always"), help="lossless packing")


def _add_shapes(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dim", action="append", default=[], metavar="NAME=N", help="the size of a named dimension")
    parser.add_argument("--shape", action="append", default=[], metavar="INPUT=N,N", help="the shape of an input")


def _add_inputs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-i", "--input", action="append", default=[], metavar="[NAME=]FILE", help=".npy, .npz or .json. Default: random"
    )
    parser.add_argument("--random", action="store_true", help="make up the inputs that no file gives")
    parser.add_argument("--seed", type=_number(int, 0), default=0, help="of random inputs")
    _add_shapes(parser)


def _add_timing(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seconds", type=_number(float, 0), default=2.0, help="how long to time for. Default: 2")


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help="save the outputs as .npz, .json, or for one .npy")
    parser.add_argument("--only", action="append", metavar="NAME", help="an output to keep. Default: all")


def _add_bench(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--profile", action="store_true", help="also time each step")
    parser.add_argument("--trace", metavar="FILE", help="save a trace for ui.perfetto.dev")
    parser.add_argument("--report", metavar="FILE", help="save a page of HTML on memory and time")


def _add_compare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tolerance", type=_number(float, 0), default=0.01, help="of a float output's relative error. Default: 0.01"
    )


def _add_generate(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-p", "--prompt", help="Default: standard input")
    parser.add_argument("--chat", action="store_true", help="send the prompt through the model's chat template")
    parser.add_argument("--system", metavar="TEXT", help="a system message. It implies --chat")
    parser.add_argument("-n", "--max-new-tokens", type=int, default=256, metavar="N", help="Default: 256")
    parser.add_argument("--temperature", type=float, help="Default: 0, which is greedy")
    parser.add_argument("--top-k", type=int, metavar="K")
    parser.add_argument("--top-p", type=float, metavar="P")
    parser.add_argument("--repetition-penalty", type=float, metavar="FACTOR")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--stop", action="append", metavar="TEXT", help="a string that ends the output")


def _add_inspect(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--weights", action="store_true", help="list each weight with its place")


def _add_doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="the one to test. The default is $CUDAEP_DEVICE, else cuda:0")


_TO_CALL = _add_model, _add_fallback, _add_session, _add_inputs
_COMMANDS = {
    "run": ("run a model once", (*_TO_CALL, _add_run)),
    "generate": ("stream text from a language model", (_add_model, _add_session, _add_generate)),
    "inspect": (
        "tell what a model takes and needs, with no GPU",
        (_add_model, _add_fallback, _add_shapes, _add_inspect),
    ),
    "bench": ("time a model, and profile it", (*_TO_CALL, _add_timing, _add_bench)),
    "compare": ("set answers and speed beside ONNX Runtime's", (*_TO_CALL, _add_timing, _add_compare)),
    "doctor": ("check the driver, the libraries and the link", (_add_doctor,)),
}


def _parser() -> _Parser:
    parser = _Parser(prog="cudaep", description="Run ONNX models on NVIDIA GPUs.")
    parser.add_argument("--version", action="version", version=f"cudaep {cudaep.__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (purpose, parts) in _COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=f"{purpose[0].upper()}{purpose[1:]}.")
        for add in parts:
            add(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.add_argument("-v", "--verbose", action="store_true", help="log what takes time")
    return parser


def _with_whole_sizes(words: Sequence[str]) -> list[str]:
    """The shell splits `--memory-limit 8 GB`."""
    joined: list[str] = []
    for word in words:
        after_number = re.search(r"--(host-)?memory-limit[= ][0-9.,]+$", " ".join(joined[-2:]))
        if after_number and re.fullmatch(r"[kmgt]i?b?|bytes|%", word, re.IGNORECASE):
            joined[-1] += f" {word}"
        else:
            joined.append(word)
    return joined


def _one_line(error: Exception) -> str:
    first, *rest = str(error).splitlines() or [type(error).__name__]
    if isinstance(error, cudaep.UnsupportedError | cudaep.ModelError) and rest:
        return f"{first} {rest[0].strip()[:300]} `cudaep inspect` lists them all."
    return " ".join([first, *rest])


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(_with_whole_sizes(sys.argv[1:] if argv is None else argv))
    if arguments.verbose:
        logging.basicConfig(format="%(relativeCreated)7.0f ms  %(message)s")
        logging.getLogger("cudaep").setLevel(logging.DEBUG)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: note(f"warning: {message}")
            code: int = importlib.import_module(f"cudaep.cli.{arguments.command}").command(arguments)
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the exit's own flush would fail again
        return _BROKEN_PIPE
    except (cudaep.Error, OSError, MemoryError) as error:
        advice = getattr(arguments, "advice", "") if isinstance(error, cudaep.InputError) else ""
        note(f"cudaep: {_one_line(error)}{advice}")
        return MISUSED if isinstance(error, cudaep.OptionError | cudaep.InputError | cudaep.ModelError) else FAILED
    except KeyboardInterrupt:
        return _INTERRUPTED
