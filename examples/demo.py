"""Solve the bundled flights task, then score one of its rows over gRPC."""

from pathlib import Path

import podium
from podium.reading import read_table
from podium_serve.local import serving

TASK = Path(__file__).parent / "flights"


def main(
    output_directory: Path = Path("runs/demo"), task: podium.Task | Path = TASK, budget: float = 30
) -> None:
    """Run `task` for `budget` seconds into `output_directory`, then serve it and score one flight."""
    result = podium.run(task, budget=budget, out=output_directory, overwrite=True)
    print(f"\nValidation {result.metric}: {result.validation_score:.3f}")

    flight = read_table(TASK / "test.csv.gz").head(1)
    with serving(output_directory) as server, server.client() as client:
        probability = client.predict(flight)["late"].item()
    print(flight.to_string(index=False))
    print(f"Probability of a late arrival, over gRPC: {probability:.6f}\n")
    print(
        f"Submission: {output_directory / 'submission.csv'}\nReport:     {output_directory / 'report.html'}"
    )


if __name__ == "__main__":
    main()
