global:
  scrape_interval: 2s

scrape_configs:
# A node_exporter on each node stands in for dcgm-exporter, serving series that the tests write.
- job_name: nvidia-dcgm-exporter
  kubernetes_sd_configs:
  - {role: node, kubeconfig_file: "@KUBECONFIG@"}
  relabel_configs:
  - source_labels: [__meta_kubernetes_node_label_e2e_trimtab_dev_role]
    regex: gpu
    action: keep
  - source_labels: [__meta_kubernetes_node_address_InternalIP]
    target_label: __address__
    replacement: "$1:9100"
  # Where the GPU Operator runs it, and so what the chart trusts by default.
  - {target_label: namespace, replacement: gpu-operator}

# As in many real clusters, any tenant can get a pod scraped, and publish what it likes.
- job_name: pod
  kubernetes_sd_configs:
  - {role: pod, kubeconfig_file: "@KUBECONFIG@"}
  relabel_configs:
  - source_labels: [__meta_kubernetes_pod_container_port_name, __meta_kubernetes_pod_phase]
    regex: metrics;Running
    action: keep
  - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
  - {source_labels: [__meta_kubernetes_pod_name], target_label: pod}
  - {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}
