# A SuperLink and three SuperNodes. See docs/deployment.md.
#
#   flwr-faaa deploy init federation lab-a lab-b lab-c --host superlink
#   USER_ID=$(id -u) docker compose up --build --wait
#   docker compose exec superlink flwr-faaa deploy submit machine --out machine/runs/first
#
# Each node reads data/<its name>.csv. Results appear in federation/server/runs.
name: flwr-faaa

x-machine: &machine
  build:
    context: .
    args:
      USER_ID: ${USER_ID:-1000}
  user: flower
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test: [CMD, flwr-faaa, deploy, status, machine]
    interval: 15s
    timeout: 10s
    start_period: 60s

x-node: &node
  <<: *machine
  command: [flwr-faaa, deploy, node, machine, --data, data.csv]
  # The host's IBM account, if it has one, for nodes with a paid back end in their node.toml.
  environment: [QISKIT_IBM_TOKEN, QISKIT_IBM_INSTANCE, QISKIT_IBM_CHANNEL, QISKIT_IBM_URL]
  depends_on:
    superlink:
      condition: service_healthy

# A missing file is then an error, where Docker would make an empty directory instead.
x-mount: &mount
  type: bind
  bind:
    create_host_path: false

x-directory: &directory
  <<: *mount
  target: /home/flower/machine

x-data: &data
  <<: *mount
  target: /home/flower/data.csv
  read_only: true

services:
  superlink:
    <<: *machine
    command: [flwr-faaa, deploy, server, machine]
    volumes:
      - {<<: *directory, source: ./federation/server}

  lab-a:
    <<: *node
    volumes:
      - {<<: *directory, source: ./federation/lab-a}
      - {<<: *data, source: ./data/lab-a.csv}

  lab-b:
    <<: *node
    volumes:
      - {<<: *directory, source: ./federation/lab-b}
      - {<<: *data, source: ./data/lab-b.csv}

  lab-c:
    <<: *node
    volumes:
      - {<<: *directory, source: ./federation/lab-c}
      - {<<: *data, source: ./data/lab-c.csv}
