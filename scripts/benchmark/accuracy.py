"""Per-token error on a real layer and real text, in every format.

    python -m scripts.benchmark.accuracy capture layer.safetensors    # needs transformers
    python -m scripts.benchmark.accuracy measure layer.safetensors

The file is small, so that it can be captured on one machine and measured on another. It holds
half the experts of Granite's layer 5, where the first token of any text is a huge outlier.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from flashinfer_moe import Experts, Format, Layout, Routing
from flashinfer_moe.backends import reference
from flashinfer_moe.benchmarking import Workload, token_errors
from flashinfer_moe.catalogue import KERNEL_FORMATS
from flashinfer_moe.layer import MoELayer
from flashinfer_moe.model import Call, Logits, Tokens

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 5
EXPERTS = 16
TOKENS = 384
TEXT = Path(__file__).parents[2] / "LICENSE"
BF16_LIMIT = 0.01


@torch.no_grad()
def capture(path: Path) -> None:
    from transformers import AutoModel, AutoTokenizer, logging

    logging.set_verbosity_error()  # the later layers are left out on purpose
    model = AutoModel.from_pretrained(MODEL, dtype=torch.float32, num_hidden_layers=LAYER + 1)
    seen: list[Tensor] = []
    block = model.layers[LAYER].block_sparse_moe
    block.register_forward_pre_hook(lambda _, arguments: seen.append(arguments[0][0]))
    text = " ".join(TEXT.read_text().split())
    model(AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, :TOKENS])

    layer = MoELayer.from_pretrained(MODEL, LAYER)
    tensors = {
        "x": seen[0].bfloat16(),
        "router": layer.router.weight.bfloat16(),
        "top_k": torch.tensor(layer.routing.top_k),
        "w13": layer.experts.w13.data[:EXPERTS],
        "w2": layer.experts.w2.data[:EXPERTS],
    }
    save_file(tensors, path)
    print(f"Wrote {path.stat().st_size / 1e6:.1f} MB to {path}")


def measure(path: Path, device: str) -> bool:
    """Print the table, and return whether every BF16 token is within the limit."""
    tensors = load_file(path, device)
    # Copied, because a view of the file need not be aligned.
    x, w13, w2 = (tensors[name].clone() for name in ("x", "w13", "w2"))
    # Tokens choose among all the experts, as on one rank of two under expert parallelism.
    logits = x.float() @ tensors["router"].float().T
    original = Workload(Experts(w13, w2), Routing(int(tensors["top_k"])))
    exact = original.exact(x, logits)
    visited = exact.any(dim=1)

    def errors(result: Tensor, expected: Tensor) -> Tensor:
        return token_errors(result[visited], expected[visited])

    ours = "Reference backend" if x.is_cpu else "Kernels"
    print(
        f"{ours} on {device}: {int(visited.sum())} tokens, largest result {exact.abs().max():.0f}."
    )
    print("Median / worst relative error of a token. FP32 is on the unquantised weights.\n")
    print("| Format | Ours to FP32 | Reference to FP32 | Ours to reference |\n|---|--:|--:|--:|")
    passed = True
    for name, experts in _variants(original.experts):
        result = replace(original, experts=experts)(x, logits)
        oracle = reference.run(Call(Tokens(x), experts, Logits(logits, original.routing), x.dtype))
        assert isinstance(oracle, Tensor)
        columns = [errors(result, exact), errors(oracle, exact), errors(result, oracle)]
        cells = " | ".join(f"{column.median():.2%} / {column.max():.2%}" for column in columns)
        print(f"| {name} | {cells} |", flush=True)
        if experts.format is Format.BF16:
            passed = bool(columns[0].max() <= BF16_LIMIT)
    return passed


def _variants(original: Experts) -> Iterator[tuple[str, Experts]]:
    yield Format.BF16, original
    for format in KERNEL_FORMATS:
        if format.quantized:
            repacked = original.quantize(format)
            yield format, repacked
            if repacked.w13.layout != Layout():
                yield f"{format}, not repacked", repacked.rearrange(Layout(), Layout())


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m scripts.benchmark.accuracy",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("step", choices=["capture", "measure"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.step == "capture":
        capture(args.file)
    elif not measure(args.file, args.device):
        raise SystemExit(f"a BF16 token is more than {BF16_LIMIT:.0%} off FP32 maths")


if __name__ == "__main__":
    main()
