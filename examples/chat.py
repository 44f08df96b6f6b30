"""Chat with an exported language model: python examples/chat.py FOLDER. scripts/export-models makes one."""

import sys

import cudaep


def main(folder: str) -> None:
    messages = []
    with cudaep.Generator(folder) as generator:
        print("> ", end="", flush=True)
        for line in sys.stdin:
            messages.append({"role": "user", "content": line.strip()})
            reply = ""
            for piece in generator.chat(messages, max_new_tokens=256, temperature=0.3, top_p=0.9):
                print(piece, end="", flush=True)
                reply += piece
            messages.append({"role": "assistant", "content": reply})
            print("\n> ", end="", flush=True)
        metrics = generator.metrics()
        print(f"\n{metrics.reused_tokens} of {metrics.prompt_tokens} prompt tokens were already in the cache.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
