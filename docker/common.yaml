services:
  # One service in each file extends this, so that the image is built once.
  built:
    extends: { service: fedekd }
    build: { context: .., dockerfile: docker/Dockerfile }
    pull_policy: build
  fedekd:
    image: fedekd:0.3.0
    pull_policy: never
    # The owner of the provisioned folder, whose keys nobody else can read.
    user: ${FEDEKD_USER:-10001}
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges:true]
