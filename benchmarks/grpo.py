"""TRL's GRPO on two real engines, of which one is killed. It draws docs/grpo.svg."""

import argparse
import math
import os
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.fleets import running_fleet
from benchmarks.harness import report, require
from tests.support import grpo
from tests.support.models import TOLERANCE

_LEFT, _RIGHT = 48, 620


def _x(step):
    return round(_LEFT + (_RIGHT - _LEFT) * step / grpo.STEPS, 1)


def _panel(title, values, ticks, top, height):
    """`ticks` are labels by value, and span the axis."""

    def y(value):
        return round(top + height * (max(ticks) - value) / (max(ticks) - min(ticks)), 1)

    yield f'<text x="{_LEFT}" y="{top - 10}" font-weight="bold">{title}</text>'
    for value, label in ticks.items():
        yield f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#ddd"/>'
        yield f'<text x="{_LEFT - 6}" y="{y(value) + 4}" text-anchor="end">{label}</text>'
    yield f'<path d="M{_x(grpo.KILLED_AT)} {top}v{height}" stroke="#c33" stroke-dasharray="4"/>'
    points = " ".join(f"{_x(step)},{y(value)}" for step, value in enumerate(values, 1))
    yield f'<polyline points="{points}" fill="none" stroke="#26b" stroke-width="2"/>'


def draw(rewards, gaps):
    powers = [math.log10(max(gap, 1e-8)) for gap in gaps]
    decades = {power: f"1e{power}" for power in (-8, -6, -4, -2)}
    parts = [
        '<svg xmlns="http://www.w3.org/2000/svg" width="640" height="350" font-family="sans-serif"',
        'font-size="12"><rect width="640" height="350" fill="#fff"/>',
        *_panel("Mean reward", rewards, {value: value for value in (0, 0.25, 0.5, 0.75, 1)}, 30, 150),
        *_panel("Largest gap between the fleet's logprobs and the trainer's", powers, decades, 225, 80),
        f'<text x="{_x(grpo.KILLED_AT) + 6}" y="170" fill="#c33">one of two engines is killed</text>',
        *(
            f'<text x="{_x(step)}" y="323" text-anchor="middle">{step}</text>'
            for step in range(0, grpo.STEPS + 1, 10)
        ),
        f'<text x="{_x(grpo.STEPS / 2)}" y="340" text-anchor="middle">Step</text></svg>\n',
    ]
    (Path(__file__).parents[1] / "docs" / "grpo.svg").write_text("\n".join(parts))


def measure(folder, output, cluster, fleet):
    trainer = grpo.train_through_a_kill(folder, output, cluster, fleet)
    rewards, gaps = grpo.logged(trainer, "reward"), grpo.logged(trainer, grpo.GAP)
    first, last = mean(rewards[:5]), mean(rewards[-5:])
    require(max(gaps) < TOLERANCE, f"logprobs differ by {max(gaps)}")
    require(last > first + 0.5, f"the reward went from {first} to {last}")
    draw(rewards, gaps)
    report("grpo", None, firstReward=round(first, 2), lastReward=round(last, 2), largestGap=max(gaps))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["vllm", "sglang"], default="vllm")
    engine = parser.parse_args().engine
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    with tempfile.TemporaryDirectory(prefix="enginefleet-grpo-") as scratch:
        folder = grpo.save_model(Path(scratch, "model"))
        with running_fleet(engine, folder, 2, dtype="float32") as (cluster, fleet):
            measure(folder, Path(scratch, "output"), cluster, fleet)


if __name__ == "__main__":
    main()
