"""Times models from C++ in bf16 at batch 1: plain, as a graph written by hand, and wrapped.

The models are exported to a folder and then timed by the program that `make benchmark` builds.
Exporting compiles, so `--step` can keep it apart from the timing.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn
from torch.jit._script import script  # Torch 2.16 has no torch.jit.script.

import torch_cudagraph_ext as cg

BUILD = Path(__file__).resolve().parents[1] / "build"


@dataclass(frozen=True)
class Row:
    make: Callable[[], nn.Module]
    shape: tuple[int, ...]
    inductor: bool = False


def encoder(layers: int, width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 12, 4 * width, activation="gelu", batch_first=True)
    return nn.TransformerEncoder(layer, layers)


def mlp() -> nn.Module:
    blocks = [(nn.Linear(256, 256), nn.GELU(), nn.LayerNorm(256)) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


ROWS = {
    "resnet50": Row(torchvision.models.resnet50, (1, 3, 224, 224)),
    "transformer": Row(lambda: encoder(layers=12, width=768), (1, 128, 768)),
    "aotinductor_mlp": Row(mlp, (1, 256), inductor=True),
}


def files_of(name: str, folder: Path) -> list[Path]:
    suffixes = [".pt2"] if ROWS[name].inductor else [".plain.pt", ".scripted.pt"]
    return [folder / (name + suffix) for suffix in suffixes]


def export(name: str, folder: Path) -> None:
    row, files = ROWS[name], files_of(name, folder)
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    model = row.make().eval().to(torch.bfloat16, memory_format=torch.channels_last)
    if row.inductor:
        with torch.no_grad():
            example = torch.randn(row.shape, device="cuda", dtype=torch.bfloat16)
            program = torch.export.export(model.cuda(), (example,))
            torch._inductor.aoti_compile_and_package(program, package_path=str(files[0]))
    else:
        plain = script(model)
        plain.save(files[0])
        cg.script(plain).save(files[1])


def measure(name: str, folder: Path, program: Path, rounds: int) -> dict[str, Any]:
    command = [program, rounds, *files_of(name, folder), *ROWS[name].shape]
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True)
    if done.returncode != 0:
        return {"error": f"{program.name} exited with {done.returncode}"}
    result: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return result


def table(results: dict[str, dict[str, Any]]) -> str:
    lines = [
        "| model | plain (µs) | by hand (µs) | ours (µs) | plain / ours | ours / by hand | equal |",
        "|---|---|---|---|---|---|---|",
    ]
    for name, result in results.items():
        if "error" in result:
            lines.append(f"| {name} | {result['error']} | | | | | |")
            continue
        plain, hand, ours = (result[peer]["median_us"] for peer in ("plain", "by_hand", "ours"))
        equal = "yes" if result["ours"]["equal"] else "no"
        lines.append(
            f"| {name} | {plain:,.0f} | {hand:,.0f} | {ours:,.0f} | {plain / ours:.2f} "
            f"| {ours / hand:.2f} | {equal}{'' if result['replayed'] else ', not replayed'} |"
        )
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--step", type=str.lower, choices=["export", "time"], help="default: both")
    parser.add_argument("--models", type=str.lower, nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--folder", type=Path, default=BUILD / "deploy_models")
    parser.add_argument("--program", type=Path, default=BUILD / "benchmark_deploy")
    parser.add_argument("--rounds", type=int, default=25, help="of 20 calls for each peer")
    parser.add_argument("--output", type=Path, default=BUILD / "deploy.json")
    arguments = parser.parse_args()

    timing = arguments.step != "export"
    needs_gpu = timing or any(ROWS[name].inductor for name in arguments.models)
    if needs_gpu and not torch.cuda.is_available():
        sys.exit("Timing, and exporting an AOTInductor package, need a CUDA device.")
    if timing and not arguments.program.is_file():
        sys.exit(f"{arguments.program} is missing. Build with -DCUDAGRAPH_EXT_BENCHMARKS=ON.")

    if arguments.step != "time":
        for name in arguments.models:
            print(f"Exporting {name}", file=sys.stderr)
            export(name, arguments.folder)
    if not timing:
        return

    program = arguments.program.resolve()
    results = {n: measure(n, arguments.folder, program, arguments.rounds) for n in arguments.models}
    record = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "rows": results}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    arguments.output.write_text(json.dumps(record, indent=2) + "\n")
    print(table(results))
    if not all(result.get("replayed") and result["ours"]["equal"] for result in results.values()):
        sys.exit("Some model failed, was not replayed, or differs from its plain form.")


if __name__ == "__main__":
    main()
