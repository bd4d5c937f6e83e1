"""Parses a page of metrics from stdin with Prometheus's parser, checks its form, and prints the samples as JSON."""

import json
import sys

from prometheus_client.parser import text_string_to_metric_families


def main() -> None:
    samples: dict[str, float] = {}
    families = list(text_string_to_metric_families(sys.stdin.read()))
    assert len({family.name for family in families}) == len(families), "a family comes twice"
    for family in families:
        assert family.name.startswith("siltlog_") and family.documentation, family.name
        assert family.type in ("counter", "gauge", "histogram"), family.name
        for sample in family.samples:
            labels = ",".join(f"{name}={value}" for name, value in sorted(sample.labels.items()))
            series = f"{sample.name.removeprefix('siltlog_')}{{{labels}}}"
            assert series not in samples, f"{series} comes twice"
            samples[series] = min(sample.value, sys.float_info.max)
    json.dump(samples, sys.stdout, allow_nan=False)


if __name__ == "__main__":
    main()
