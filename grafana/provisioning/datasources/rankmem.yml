# Only for a Grafana that has no Prometheus yet: the dashboards work with whichever one you pick.
apiVersion: 1
datasources:
  - name: Prometheus (rankmem)
    uid: rankmem-prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    jsonData:
      timeInterval: 10s # the scrape interval, from which Grafana sizes its rate windows
