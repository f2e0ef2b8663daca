{{- if .Values.prometheusRule.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "rankmem.metadata" (list . "rules" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    {{- range $path, $_ := .Files.Glob "files/rules/*.yml" }}
    {{- range ($.Files.Get $path | fromYaml).groups }}
    {{- /* The operator's default is 30 s, and a leaking job may not have that long. */}}
    {{- list (merge . (dict "interval" "10s")) | toYaml | nindent 4 }}
    {{- end }}
    {{- else }}
    {{- fail "files/rules is empty: it links into the checkout, so move the chart with `helm package`" }}
    {{- end }}
{{- end }}
