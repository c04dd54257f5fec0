# These extend the built-in roles. Nobody but the operator may write a job's status, which is its
# record of what it has decided.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "trimtab.fullname" . }}-edit
  labels:
    {{- include "trimtab.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-admin: "true"
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
- apiGroups: [trimtab.dev]
  resources: [trainingjobs]
  verbs: [get, list, watch, create, update, patch, delete, deletecollection]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "trimtab.fullname" . }}-view
  labels:
    {{- include "trimtab.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
- apiGroups: [trimtab.dev]
  resources: [trainingjobs, trainingjobs/status]
  verbs: [get, list, watch]
