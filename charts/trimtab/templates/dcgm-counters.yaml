{{- /* One for each generation of names, since dcgm-exporter refuses a name that it does not know. */}}
{{- if .Values.dcgmCounters.namespace }}
{{- range $column, $release := list "4.8" "4.9" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "trimtab.fullname" $ }}-dcgm-{{ $release | replace "." "-" }}
  namespace: {{ $.Values.dcgmCounters.namespace | quote }}
  labels:
    {{- include "trimtab.labels" $ | nindent 4 }}
data:
  dcgm-metrics.csv: |
    {{- range $.Files.Lines "files/dcgm-fields.csv" }}
    {{- if hasPrefix "DCGM_" . }}
    {{- $row := splitList ", " . }}
    {{ index $row $column | replace "=" (first $row) }}, {{ slice $row 2 | join ", " }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
