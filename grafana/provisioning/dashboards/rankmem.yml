apiVersion: 1
providers:
  - name: rankmem
    folder: rankmem
    type: file
    options:
      path: /var/lib/grafana/dashboards/rankmem
