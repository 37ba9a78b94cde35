"""Film trained runs side by side, as one small GIF for the README."""

import argparse
import tempfile
from pathlib import Path

import av
from PIL import Image, ImageOps

import lit_rl

SIDE, FRAMES, FRAMES_A_SECOND = 160, 60, 10


def clip(run: str) -> list[Image.Image]:
    """The start of an episode in real time, which loops if it is short."""
    with tempfile.TemporaryDirectory() as scratch:
        lit_rl.evaluate(run, 1, max_steps=300, video=(path := Path(scratch, "film.mp4")))
        with av.open(path) as film:
            rate = float(film.streams.video[0].average_rate or FRAMES_A_SECOND)
            frames = [ImageOps.fit(x.to_image(), (SIDE, SIDE)) for x in film.decode(video=0)]
    return [frames[int(x * rate / FRAMES_A_SECOND) % len(frames)] for x in range(FRAMES)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--output", default="docs/agents.gif")
    options, strips = parser.parse_args(), []
    for tiles in zip(*map(clip, options.runs), strict=True):
        strips.append(Image.new("RGB", (SIDE * len(tiles), SIDE)))
        for index, tile in enumerate(tiles):
            strips[-1].paste(tile, (index * SIDE, 0))
    first, *rest = (x.quantize(96) for x in strips)
    first.save(
        options.output, save_all=True, append_images=rest, duration=1000 // FRAMES_A_SECOND, loop=0
    )


if __name__ == "__main__":
    main()
