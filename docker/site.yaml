# FEDEKD_FOLDER=/path/to/north FEDEKD_DATA=/path/to/data FEDEKD_USER=$(id -u) docker compose -f docker/site.yaml up -d
# If only a group may read the data, add FEDEKD_DATA_GROUP=$(stat -c %g /path/to/data).
# In site.toml, write data = "/data", or a file in it. For a GPU, add -f docker/cuda.yaml.
name: fedekd-site
services:
  site:
    extends: { file: common.yaml, service: built }
    group_add: ["${FEDEKD_DATA_GROUP:-10001}"]
    command: [site, /federation]
    volumes:
      - ${FEDEKD_FOLDER:?the folder that fedekd provision wrote}:/federation:ro
      - ${FEDEKD_DATA:?the folder that holds the data}:/data:ro
      - state:/state
volumes:
  state:
