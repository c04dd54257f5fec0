apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "trimtab.metadata" . | nindent 2 }}
data:
  config.json: |
    {{- include "trimtab.config" . | fromYaml | toPrettyJson | nindent 4 }}
