"""`python -m tests.emulator.compiling [NAME ...]` compiles built-ins with NVRTC, and prints what that takes."""

import argparse
import time

import pytest

from difflab.compiler import cache
from difflab.compiler.cuda import nvrtc
from tests.emulator.built_ins import built_ins
from tests.emulator.driver import SCHEDULES, emulate, force_schedule

ARCHITECTURES = "sm_80", "sm_90"


def texts_of(run, schedule):
    """With their kernels' names. An op that has run before in this process is left out."""
    with pytest.MonkeyPatch.context() as patch:
        driver = emulate(patch, flags=["-O0"])
        force_schedule(patch, schedule)
        run(2, 2)
    return driver.texts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the starts of some, such as mpm")
    names, kernels = tuple(parser.parse_args().names) or "", []
    print("| Scene | Schedule | Kernels | " + " | ".join(f"Seconds for {name}" for name in ARCHITECTURES) + " |")
    for scene, run in built_ins().items():
        for schedule in SCHEDULES if scene.startswith(names) else ():
            texts, seconds = texts_of(run, schedule), []
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr(cache, "fetch", lambda _, make: make())
                for architecture in ARCHITECTURES if texts else ():
                    start = time.process_time()
                    binaries = [nvrtc.compile_text(text, architecture) for text in texts]
                    seconds.append(f"{time.process_time() - start:.1f}")
            if texts:
                kernels += [
                    (len(own.image), scene, name, *own[1:]) for own, name in zip(binaries, texts.values(), strict=True)
                ]
                print(f"| {scene} | {schedule} | {len(texts)} | {' | '.join(seconds)} |", flush=True)
    print(f"\n| The largest for {ARCHITECTURES[-1]} | Kernel | kB | Registers | Bytes spilled |")
    for size, scene, name, registers, spilled in sorted(kernels, reverse=True)[:10]:
        print(f"| {scene} | {name} | {size // 1000} | {registers} | {spilled} |")


if __name__ == "__main__":
    main()
