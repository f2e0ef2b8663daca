# Stand-ins for the Prometheus Operator's two kinds. They have only the fields that the chart uses, and refuse any other.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [selector, endpoints]
              properties:
                selector:
                  type: object
                  properties:
                    matchLabels: {type: object, additionalProperties: &text {type: string}}
                endpoints:
                  type: array
                  items:
                    type: object
                    properties:
                      port: *text
                      interval: *text
                      honorLabels: {type: boolean}
                      scheme: {type: string, enum: [http, https]}
                      tlsConfig:
                        type: object
                        properties:
                          serverName: *text
                          ca:
                            type: object
                            properties:
                              secret: &key {type: object, required: [key], properties: {name: *text, key: *text}}
                      authorization: {type: object, properties: {credentials: *key}}
                      relabelings:
                        type: array
                        items:
                          type: object
                          properties:
                            action: *text
                            regex: *text
                            replacement: *text
                            sourceLabels: {type: array, items: *text}
                            targetLabel: *text
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: prometheusrules.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: PrometheusRule, plural: prometheusrules}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                groups:
                  type: array
                  items:
                    type: object
                    required: [name]
                    properties:
                      name: &text {type: string}
                      interval: *text
                      rules:
                        type: array
                        items:
                          type: object
                          required: [expr]
                          properties:
                            alert: *text
                            record: *text
                            expr: *text
                            for: *text
                            keep_firing_for: *text
                            labels: {type: object, additionalProperties: *text}
                            annotations: {type: object, additionalProperties: *text}
