# shellcheck shell=bash
# A throwaway certificate authority, and an identity for each part of the cluster.

make_pki() {
  local name
  mkdir -m 700 "$PKI"
  new_certificate ca /CN=lab-ca -addext keyUsage=critical,keyCertSign
  openssl ecparam -name prime256v1 -genkey -noout -out "$PKI/service-accounts.key"
  make_identity apiserver /O=system:masters/CN=apiserver \
    "IP:$CP_IP,IP:$API_SERVICE_IP$(printf ',DNS:%s' kubernetes{,.default{,.svc{,.cluster.local}}})"
  make_identity admin /O=system:masters/CN=admin
  for name in kube-controller-manager kube-scheduler kube-proxy; do
    make_identity $name /CN=system:$name
  done
  for name in "${NODES[@]}"; do
    make_identity "$name" "/O=system:nodes/CN=system:node:$name" "IP:$(node_ip "$name")"
  done
}

new_certificate() { # NAME SUBJECT [OPENSSL_ARG...]
  quietly openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30 \
    -keyout "$PKI/$1.key" -out "$PKI/$1.crt" -subj "$2" "${@:3}"
}

make_identity() { # NAME SUBJECT [SUBJECT_ALT_NAMES]: a key, a certificate and a kubeconfig
  new_certificate "$1" "$2" -CA "$PKI/ca.crt" -CAkey "$PKI/ca.key" \
    -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth \
    ${3:+-addext "subjectAltName=$3"}
  cat >"$PKI/$1.conf" <<YAML
apiVersion: v1
kind: Config
clusters: [{name: lab, cluster: {server: "https://$CP_IP:6443", certificate-authority: $PKI/ca.crt}}]
users: [{name: $1, user: {client-certificate: $PKI/$1.crt, client-key: $PKI/$1.key}}]
contexts: [{name: lab, context: {cluster: lab, user: $1, namespace: default}}]
current-context: lab
YAML
}
