import sys
from pathlib import Path

from grafana.generator import fleet, job, node

folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parents[1] / "dashboards"
for name, module in {"fleet": fleet, "job": job, "node": node}.items():
    (folder / f"{name}.json").write_text(module.build())
