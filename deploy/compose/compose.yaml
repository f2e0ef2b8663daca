# rankmem, Prometheus, Alertmanager and Grafana on one host. Each uses the host's network and listens on 127.0.0.1
# alone, so the shipped configuration works unchanged and no other machine can connect.
name: rankmem

x-service: &service
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-rankmem: &rankmem
  <<: *service
  build: ../..
  read_only: true
  tmpfs: [/tmp]

services:
  collector:
    <<: *rankmem
    command: [collector, --alertmanager=http://127.0.0.1:9093]
    mem_limit: 4g
    volumes: [collector:/var/lib/rankmem]

  agent:
    <<: *rankmem
    # After each boot Docker makes the socket's folder anew, for root. So it starts as root, for that one step.
    user: "0"
    cap_add: [CHOWN, SETGID, SETUID]
    entrypoint:
      - sh
      - -c
      - chown 19470 /run/rankmem && exec setpriv --reuid=19470 --regid=19470 --clear-groups rankmem "$$@"
      - sh
    command: [agent, --collector=127.0.0.1:19470]
    mem_limit: 512m
    pid: host # NVML lists no process that its caller cannot see
    cgroup: host # for the jobs' memory limits
    volumes:
      - agent:/var/lib/rankmem
      - /run/rankmem:/run/rankmem
      - /etc/passwd:/etc/passwd:ro # for users' names
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu, utility]}

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - prometheus:/prometheus
      - ../prometheus:/etc/prometheus:ro

  alertmanager:
    <<: *service
    image: prom/alertmanager:v0.28.1
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address= # or it gossips on every interface
    volumes:
      - alertmanager:/alertmanager
      - ../alertmanager:/etc/alertmanager:ro

  grafana:
    <<: *service
    image: grafana/grafana:11.6.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      # Anyone on this host may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ../../grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ../../grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ../../grafana/dashboards:/var/lib/grafana/dashboards/rankmem:ro

volumes:
  collector:
  agent:
  prometheus:
  alertmanager:
