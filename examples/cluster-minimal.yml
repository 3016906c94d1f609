# One machine with every role. `coracle up --config cluster-minimal.yml` logs in as `ssh root@198.51.100.11` would.
nodes:
  - address: 198.51.100.11
    user: root
    role: [controlplane, etcd, worker]
