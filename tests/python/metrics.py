"""Reads /metrics with Prometheus's strict parser, and prints the spaces: metrics.py FILE"""

import json
import sys
from pathlib import Path

from prometheus_client.openmetrics.parser import text_string_to_metric_families

text = Path(sys.argv[1]).read_text()
families = {family.name: family for family in text_string_to_metric_families(text)}
print(json.dumps([sample.labels["space"] for sample in families["lycosa_space_tuples"].samples]))
