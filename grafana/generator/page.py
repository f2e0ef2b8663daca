"""What the three dashboards share: the data source, the variables, the links and the layout."""

import json
from collections.abc import Mapping, Sequence

from grafana.generator.queries import ALERTS
from grafana_foundation_sdk.builders import dashboard
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import dashboard as model

DATASOURCE = model.DataSourceRef(type_val="prometheus", uid="${datasource}")
UIDS = {"job_id": "rankmem-job", "node": "rankmem-node"}  # the dashboard for each label

Panel = Builder[model.Panel]


def chosen(label: str) -> str:
    """A matcher for the value that the viewer picked.

    Grafana's own escaping leaves double quotes alone and mangles single ones, so the value goes unescaped into a raw
    string, where only a backtick is special.
    """
    return f"{label}=`${{{label}:raw}}`"


def link_to(label: str) -> dict[str, str]:
    """From a table's cell to the dashboard of its value."""
    carried = "${datasource:queryparam}&${__url_time_range}"
    return {"title": "Open", "url": f"/d/{UIDS[label]}?var-{label}=${{__value.raw:percentencode}}&{carried}"}


def picker(label: str, title: str, metric: str) -> dashboard.QueryVariable:
    return (
        dashboard.QueryVariable(label)
        .label(title)
        .datasource(DATASOURCE)
        .query(f"label_values({metric}, {label})")
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.NATURAL_ASC)
    )


def page(
    title: str,
    uid: str,
    rows: Mapping[str, Sequence[Panel]],
    *,
    variable: dashboard.QueryVariable | None = None,
    alerts: str | None = None,
) -> str:
    """The dashboard's JSON. `alerts` is a matcher for the alerts to mark on its graphs."""
    others = dashboard.DashboardLink("rankmem").type(model.DashboardLinkType.DASHBOARDS).tags(["rankmem"])
    board = (
        dashboard.Dashboard(f"rankmem / {title}")
        .uid(uid)
        .tags(["rankmem"])
        .time("now-1h", "now")
        .refresh("30s")
        .tooltip(model.DashboardCursorSync.CROSSHAIR)
        .link(others.keep_time(True).include_vars(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"))
    )
    if variable is not None:
        board.with_variable(variable)
    if alerts is not None:
        loud = f'{ALERTS}{{{alerts}, severity!="info"}}'
        board.annotation(dashboard.AnnotationQuery().name("Alerts").datasource(DATASOURCE).icon_color("red").expr(loud))
    for heading, panels in rows.items():
        board.with_row(dashboard.Row(heading))
        for panel in panels:
            board.with_panel(panel)

    document = json.loads(JSONEncoder().encode(board.build()))
    for number, panel in enumerate(document["panels"], 1):
        panel["id"] = number
    for annotation in document["annotations"].get("list", []):  # the SDK has no setters for these
        annotation |= {"titleFormat": "{{alert}}", "tagKeys": "severity,cause,rank", "step": "10s"}
    return json.dumps(document, indent=1, sort_keys=True) + "\n"
