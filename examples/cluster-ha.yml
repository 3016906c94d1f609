# Three servers and a worker, behind a bastion. docs/up.md lists the keys.
cluster_name: shop
ssh_key_path: ~/.ssh/id_ed25519

bastion_host:
  address: 198.51.100.3
  user: ops

authentication:
  strategy: x509
  sans: [kube.example.net]

services:
  etcd:
    backup_config: {interval_hours: 6, retention: 12}
  kube-api:
    secrets_encryption_config: {enabled: true}

upgrade_strategy:
  max_unavailable_worker: 10%

addons: |
  apiVersion: v1
  kind: ConfigMap
  metadata: {name: greeting}
  data: {text: Hello}

addons_include:
  - hello.yaml

# Any setting of `coracle server`.
coracle:
  disable: [traefik]

nodes:
  - address: 198.51.100.11
    hostname_override: server-1
    user: root
    role: [controlplane, etcd]
  - address: 198.51.100.12
    hostname_override: server-2
    user: ops # It may use sudo without a password.
    role: [controlplane, etcd]
  - address: 198.51.100.13
    hostname_override: server-3
    user: root
    role: [controlplane, etcd, worker]
  - address: 198.51.100.21
    hostname_override: worker-1
    user: root
    role: [worker]
    labels: {zone: east}
