{{- if .Values.dashboards.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "rankmem.metadata" (list . "dashboards" .Values.dashboards.labels) | nindent 2 }}
data:
  {{- range $path, $_ := .Files.Glob "files/dashboards/*.json" }}
  {{- /* Grafana's sidecar puts every chart's dashboards in one folder, where node.json may be taken. */}}
  rankmem-{{ base $path }}: {{ $.Files.Get $path | toJson }}
  {{- else }}
  {{- fail "files/dashboards is empty: it links into the checkout, so move the chart with `helm package`" }}
  {{- end }}
{{- end }}
