{{- $agent := .Values.agent -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "rankmem.metadata" (list . "agent" nil) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "rankmem.selector" (list . "agent") | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 10%}
  template:
    metadata:
      labels:
        {{- include "rankmem.selector" (list . "agent") | nindent 8 }}
    spec:
      {{- include "rankmem.pod" (list . $agent) | nindent 6 }}
      # NVML lists no process that its caller cannot see.
      hostPID: true
      initContainers:
        # The kubelet makes host folders for root.
        - name: own-folders
          {{- include "rankmem.image" . | nindent 10 }}
          command: [chown, {{ include "rankmem.uid" . | quote }}, /run/rankmem, /var/lib/rankmem]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            {{- include "rankmem.confined" (list "CHOWN") | nindent 12 }}
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            - {name: socket, mountPath: /run/rankmem}
            - {name: data, mountPath: /var/lib/rankmem}
      containers:
        - name: agent
          {{- include "rankmem.image" . | nindent 10 }}
          args:
            - agent
            - --node=$(NODE_NAME)
            - --collector={{ include "rankmem.collectorHost" . }}:19470
            {{- if .Values.insecure }}
            - --insecure
            {{- else }}
            - --tls-ca=/etc/rankmem/secrets/ca.crt
            - --token-file=/etc/rankmem/secrets/agent.token
            {{- end }}
            {{- range $agent.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            - {name: NVIDIA_DRIVER_CAPABILITIES, value: utility}
            {{- if $agent.mig.monitor }}
            - {name: NVIDIA_MIG_MONITOR_DEVICES, value: all}
            {{- end }}
            {{- range $agent.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          securityContext:
            {{- if $agent.privileged }}
            privileged: true
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "rankmem.confined" (ternary (list "SYS_ADMIN") nil (eq $agent.mig.monitor true)) | nindent 12 }}
            {{- end }}
          livenessProbe:
            exec:
              command: [python, -c, {{ .Files.Get "files/agent_is_alive.py" | toJson }}]
            initialDelaySeconds: 30
            periodSeconds: 60
            timeoutSeconds: 20
            failureThreshold: 2
          resources: {{ toJson $agent.resources }}
          volumeMounts:
            - {name: socket, mountPath: /run/rankmem}
            - {name: data, mountPath: /var/lib/rankmem}
            - {name: tmp, mountPath: /tmp}
            # The node's, for the jobs' memory limits. The container would otherwise have only its own there.
            - {name: cgroups, mountPath: /sys/fs/cgroup, readOnly: true}
            {{- if not .Values.insecure }}
            - {name: secrets, mountPath: /etc/rankmem/secrets, readOnly: true}
            {{- end }}
            {{- range $agent.extraVolumeMounts }}
            - {{ toJson . }}
            {{- end }}
      volumes:
        - name: socket
          hostPath: {path: /run/rankmem, type: DirectoryOrCreate}
        # OOMs that no collector has taken yet, which must outlive the pod.
        - name: data
          hostPath: {path: /var/lib/rankmem-agent, type: DirectoryOrCreate}
        - name: tmp
          emptyDir: {}
        - name: cgroups
          hostPath: {path: /sys/fs/cgroup, type: Directory}
        {{- if not .Values.insecure }}
        - {{ include "rankmem.secrets" (list . (list "ca.crt") (list "agent")) | indent 10 | trim }}
        {{- end }}
        {{- range $agent.extraVolumes }}
        - {{ toJson . }}
        {{- end }}
