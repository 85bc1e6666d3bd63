#!/usr/bin/env bash
# The four hospitals and their coordinator, each in a network namespace of its own on this machine.
# Needs root, iproute2 and nginx. Usage: rehearse.sh FOLDER [ROUNDS]
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
work=$(realpath -m "${1:?name a new folder to work in}")
rounds=${2:-3}
sites=(cleveland hungary long-beach switzerland)
net=fedekd$$
services=()

clean_up() {
  [ ${#services[@]} = 0 ] || kill "${services[@]}" 2>/dev/null || true
  wait
  for name in coordinator "${sites[@]}"; do ip netns delete "$net-$name" 2>/dev/null || true; done
}
trap clean_up EXIT

await() {
  for _ in $(seq 3000); do grep -qs "$1" "$2" && return || sleep 0.1; done
  cat "$2" && return 1
}

federate() {
  ip netns exec "$net-coordinator" "$work/federation/coordinator/run.sh" "$here/heart.toml" \
    --set "rounds=$rounds" --out "$work/$1" "${@:2}" | tee "$work/$1.log"
}

mkdir "$work"
python "$here/prepare.py"
fedekd provision 10.77.0.1 "${sites[@]}" --out "$work/federation"

# The coordinator has one link to each hospital, and no hospital can reach another.
ip netns add "$net-coordinator"
ip -n "$net-coordinator" link set lo up
for index in "${!sites[@]}"; do
  site=${sites[$index]} address=10.77.0.$((index + 2))
  ip netns add "$net-$site"
  ip -n "$net-coordinator" link add "$site" type veth peer name uplink netns "$net-$site"
  ip -n "$net-coordinator" address add 10.77.0.1 peer "$address" dev "$site"
  ip -n "$net-coordinator" link set "$site" up
  ip -n "$net-$site" address add "$address" peer 10.77.0.1 dev uplink
  ip -n "$net-$site" link set uplink up
  ip -n "$net-$site" link set lo up

  folder=$work/federation/sites/$site
  cp "$here/data/$site.csv" "$folder/data/"
  sed -i "s|^data = .*|data = \"data/$site.csv\"|" "$folder/site.toml"
done
cp "$here/my_models.py" "$work/federation/sites/cleveland/"
echo 'model = "my_models:build"' >>"$work/federation/sites/cleveland/site.toml"
echo 'lacks = ["chol"]' >>"$work/federation/sites/switzerland/site.toml"

# Each hospital reads the plan, and approves its hash.
for site in "${sites[@]}"; do
  plan=$(fedekd approve "$work/federation/sites/$site" "$here/heart.toml" --set "rounds=$rounds" | awk '/^plan/ {print $2}')
  fedekd approve "$work/federation/sites/$site" "$plan"
done

ip netns exec "$net-coordinator" "$work/federation/coordinator/start.sh" >"$work/coordinator.log" 2>&1 &
services+=($!)
await "^ready" "$work/coordinator.log"
for site in "${sites[@]}"; do
  ip netns exec "$net-$site" "$work/federation/sites/$site/start.sh" >"$work/$site.log" 2>&1 &
  services+=($!)
done

echo "== Undisturbed"
federate undisturbed
fedekd run "$here/heart.toml" --set "rounds=$rounds" --out "$work/simulated" | tee "$work/simulated.log"
diff <(grep -A5 '^site  ' "$work/undisturbed.log") <(grep -A5 '^site  ' "$work/simulated.log")
echo "== The deployment's scores equal the simulation's"

echo "== With Hungary's link cut from the end of round 1 until round 2 has closed"
federate disturbed --set federation.round-timeout=75 &
run=$!
await round "$work/disturbed/rounds.jsonl" # the log comes later, when round 2 may be over
ip -n "$net-coordinator" link set hungary down
await "^round 2/" "$work/disturbed.log"
ip -n "$net-coordinator" link set hungary up
# Should Hungary be back too late for the closing exchange, a resume gives it its model.
wait $run || federate disturbed --resume
echo "== Completed"
