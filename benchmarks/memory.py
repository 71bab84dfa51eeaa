"""What a capture of gpt2 (124 million parameters) adds to the memory of one training step.

    python -m benchmarks.memory

Each figure is the peak resident memory of a process of its own, so this needs Linux.
"""

from benchmarks.timing import header, isolated, processor, row

N_PARAMETERS = 124_439_808
SET_UP = """
import torch, transformers, sgnstats.capture
torch.manual_seed(0)
model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).train({training})
tokens = torch.randint(50257, (200, {length}))
model(input_ids=tokens[:{size}], labels=tokens[:{size}]).loss.backward()
model.zero_grad()
"""
CAPTURE = """
data = dict(input_ids=tokens, labels=tokens)
noise = sgn.capture_noise(model, None, data, batch_size={size}, n_draws=20, n_projections=100, rng=0)
assert "example_norm" in noise, noise.attrs["example_reason"]
"""


def main() -> None:
    print(processor(), "\n")
    header(
        "Mode", "Batch × tokens", "Step (GB)", "Capture (GB)", "Bytes added a parameter", "Seconds"
    )
    for training, size, length in ((True, 2, 32), (False, 4, 128)):
        set_up = SET_UP.format(training=training, size=size, length=length)
        _, step = isolated(set_up, "")
        seconds, capture = isolated(set_up, CAPTURE.format(size=size))
        added = 1e9 * (capture - step) / N_PARAMETERS
        row(["train" if training else "eval", f"{size} × {length}", step, capture, added, seconds])


if __name__ == "__main__":
    main()
